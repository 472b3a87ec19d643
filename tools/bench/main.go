// Command bench measures weir beside nginx and wireguard-go. docs/performance.md
// has the method and the flags. Run it as root, in the repository's top folder.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

// Errors that have been printed already.
var (
	errUsage    = errors.New("bad usage")
	errReported = errors.New("failed")
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, os.Args[1:])
	stop()
	switch {
	case err == nil, errors.Is(err, flag.ErrHelp):
	case errors.Is(err, errUsage):
		os.Exit(2)
	case errors.Is(err, errReported):
		os.Exit(1)
	default:
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, args []string) error {
	var role string
	if len(args) > 0 {
		role = args[0]
	}
	switch role {
	case "sink":
		return runSink(ctx, args[1:])
	case "device":
		return runDevice(ctx, args[1:])
	case "load":
		return runLoad(ctx, args[1:])
	}
	return runLocal(ctx, args)
}
