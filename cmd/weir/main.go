// Command weir is a UDP load balancer and WireGuard gateway.
// docs/commands.md describes its commands.
package main

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/text"
)

// The exit codes.
const (
	exitOK      = 0
	exitFailure = 1
	exitUsage   = 2
)

func main() { os.Exit(run(os.Args[1:], os.Stdin, os.Stdout, os.Stderr)) }

func newApp() *cli.App {
	return &cli.App{
		Name:     "weir",
		HelpName: "weir",
		Usage:    "a UDP load balancer and WireGuard gateway",
		Description: "To begin:  weir demo\n" +
			"           weir run --listen :5353 --backend 192.0.2.2:53 --backend 192.0.2.3:53",
		UsageText: "weir COMMAND [ARGUMENTS] [FLAGS]",
		Commands: []*cli.Command{
			runCommand(), checkCommand(), doctorCommand(), statusCommand(), topCommand(), reloadCommand(), upgradeCommand(), workerCommand(), bucketCommand(),
			backendCommand(), flowCommand(), peerCommand(), blockCommand(), nodeCommand(), anycastCommand(),

			explainCommand(), traceCommand(), demoCommand(), versionCommand(), completionCommand(), manCommand(), speakerCommand(),
		},
		HideHelpCommand: true,
		ExitErrHandler:  func(*cli.Context, error) {}, // run reports
	}
}

func run(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	app := newApp()
	app.Reader, app.Writer, app.ErrWriter = stdin, stdout, stderr
	if len(args) == 0 {
		app.Writer = stderr
		_ = app.Run([]string{"weir", "--help"})
		return exitUsage
	}
	line, err := parseLine(app, args)
	if err == nil {
		err = app.Run(line.args())
	}
	if err == nil {
		return exitOK
	}
	if problems, ok := errors.AsType[text.Problems](err); ok {
		fmt.Fprintln(stderr, problems)
	} else {
		for message := range strings.SplitSeq(err.Error(), "\n") {
			fmt.Fprintln(stderr, "weir:", text.Escape(message))
		}
	}
	if !isUsage(err) {
		return exitFailure
	}
	fmt.Fprintf(stderr, "Try '%s --help'.\n", line.name())
	return exitUsage
}

// usageError is a fault of the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

func isUsage(err error) bool {
	if problems, ok := errors.AsType[text.Problems](err); ok {
		return problems[0].Flag != ""
	}
	if failure, ok := errors.AsType[*api.Error](err); ok {
		return failure.Status == http.StatusBadRequest
	}
	_, ok := errors.AsType[usageError](err)
	return ok
}
