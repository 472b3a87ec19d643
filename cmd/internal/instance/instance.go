// Package instance says where a daemon keeps its files, and lets one daemon
// at a time have them.
package instance

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"syscall"

	"weir/cmd/internal/text"
)

const (
	systemRunDir = "/run/weir"
	socketName   = "control.sock"
	lockName     = "lock"
)

// Instance is one daemon's identity on a host.
type Instance struct {
	Name   string
	runDir string // the user's choice, if any
}

var validName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_-]{0,62}$`) // a bpffs refuses dots

// New returns the instance called name. Empty arguments stand for the defaults.
func New(name, runDir string) (Instance, error) {
	name = cmp.Or(name, "default")
	if !validName.MatchString(name) {
		return Instance{}, fmt.Errorf("instance %s must be up to 63 letters, digits, '-' and '_', starting with a letter or digit", text.Quote(name))
	}
	return Instance{name, runDir}, nil
}

// PinDir is the default directory for the instance's BPF maps.
func (i Instance) PinDir() string { return filepath.Join("/sys/fs/bpf/weir", i.Name) }

// Sockets lists the places where the control socket may be, in order.
func (i Instance) Sockets() (paths []string) {
	for _, dir := range i.runDirs() {
		if i.trusts(dir) {
			paths = append(paths, filepath.Join(dir, socketName))
		}
	}
	return paths
}

func (i Instance) runDirs() []string {
	if i.runDir != "" {
		return []string{i.runDir}
	}
	dirs := []string{filepath.Join(systemRunDir, i.Name)}
	if xdg := os.Getenv("XDG_RUNTIME_DIR"); filepath.IsAbs(xdg) {
		dirs = append(dirs, filepath.Join(xdg, "weir", i.Name))
	}
	return append(dirs, filepath.Join(tmpRunDir(), i.Name))
}

func tmpRunDir() string { return fmt.Sprintf("/tmp/weir-%d", os.Geteuid()) }

// trusts is false for a directory in /tmp that someone else could have prepared.
func (i Instance) trusts(dir string) bool {
	if i.runDir != "" || filepath.Dir(dir) != tmpRunDir() {
		return true
	}
	info, err := os.Lstat(tmpRunDir())
	return err == nil && info.IsDir() && info.Mode().Perm()&0o022 == 0 && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid()
}
