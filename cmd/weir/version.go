package main

import (
	"cmp"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"
	"strings"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
)

// Set with -ldflags "-X main.version=... -X main.commit=...".
var version, commit string

func build() api.Build {
	var tag, revision, dirty string
	if info, ok := debug.ReadBuildInfo(); ok {
		if v := info.Main.Version; v != "(devel)" && !strings.HasPrefix(v, "v0.0.0-") {
			tag = v
		}
		for _, s := range info.Settings {
			switch {
			case s.Key == "vcs.revision":
				revision = s.Value[:min(len(s.Value), 12)]
			case s.Key == "vcs.modified" && s.Value == "true":
				dirty = "-dirty"
			}
		}
	}
	return api.Build{Version: cmp.Or(version, tag, "dev"), Commit: cmp.Or(commit, revision+dirty, "unknown"), Go: runtime.Version()}
}

func describeBuild(b api.Build) string {
	return fmt.Sprintf("weir %s (commit %s, %s)", b.Version, b.Commit, b.Go)
}

func versionCommand() *cli.Command {
	return &cli.Command{
		Name:  "version",
		Usage: "print the version and the commit",
		Flags: append([]cli.Flag{jsonFlag()}, ignoredInstanceFlags()...),
		Action: func(c *cli.Context) error {
			return show(c, build(), func(w io.Writer, b api.Build) { fmt.Fprintln(w, describeBuild(b)) })
		},
	}
}

// ignoredInstanceFlags lets a wrapper pass --instance to every command.
func ignoredInstanceFlags() []cli.Flag {
	flags := instanceFlags()
	for _, f := range flags {
		f.(*cli.StringFlag).Hidden = true
	}
	return flags
}
