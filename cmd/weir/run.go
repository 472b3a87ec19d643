package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/pprof"
	"slices"
	"syscall"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/config"
	"weir/cmd/internal/daemon"
	"weir/tools/lab"
)

func runCommand() *cli.Command {
	return &cli.Command{
		Name:      "run",
		Usage:     "run the daemon in the foreground",
		UsageText: "weir run -c weir.toml\nweir run --listen :5353 --backend 192.0.2.2:53 --backend 192.0.2.3:53\nweir run --tunnel wg0.conf",
		Flags: slices.Concat([]cli.Flag{
			&cli.StringFlag{Name: "config", Aliases: []string{"c"}, Usage: "the configuration `FILE`"},
			&cli.StringSliceFlag{Name: "listen", Usage: "without a file: relay from `ADDR`, such as :53"},
			&cli.StringSliceFlag{Name: "backend", Usage: "without a file: relay to `ADDR`"},
			&cli.StringFlag{Name: "protocol", Usage: "the `NAME` of what is relayed: udp, dns, quic, wireguard, ipsec or stun"},
			&cli.StringSliceFlag{Name: "tunnel", Usage: "without a file: terminate WireGuard as the wg-quick `FILE` says"},
			boolFlag("run-hooks", "run that file's PreUp, PostUp, PreDown and PostDown commands"),
			&cli.IntFlag{Name: "workers", Usage: "run `N` workers", Base: 10, DefaultText: "one for each CPU"},
			&cli.StringFlag{Name: "engine", Usage: "the I/O engine's `NAME`: auto, uring, sqpoll or mmsg"},
			&cli.StringFlag{Name: "steering", Usage: "the steering `MODE`: auto, ebpf or hash"},
			&cli.StringFlag{Name: "offload", Usage: "the offload `MODE`: auto, xdp, tc or off"},
			&cli.StringSliceFlag{Name: "interface", Usage: "attach to the device `NAME`"},
			&cli.StringFlag{Name: "cpu-profile", Usage: "write a pprof CPU profile to `FILE`"},
			&cli.StringFlag{Name: "pin-dir", Usage: "pin BPF maps in `DIR`", DefaultText: "/sys/fs/bpf/weir/NAME", EnvVars: []string{"WEIR_PIN_DIR"}},
			&cli.StringFlag{Name: "uapi-dir", Usage: "put the sockets for wg in `DIR`", DefaultText: "/var/run/wireguard", EnvVars: []string{"WEIR_UAPI_DIR"}},
			&cli.StringFlag{Name: "state-dir", Usage: "keep drains and pins in `DIR`", DefaultText: "/var/lib/weir/NAME", EnvVars: []string{"WEIR_STATE_DIR"}},
		}, logFlags(), instanceFlags()),
		Action: runDaemon,
	}
}

// configLoader returns the function that reads the configuration, at the start
// and at each reload. After an upgrade, the start has the running configuration.
func configLoader(c *cli.Context, running *config.Source) (func() (*config.Config, error), error) {
	path := c.String("config")
	inline := slices.IndexFunc(inlineFlags, c.IsSet)
	switch {
	case path != "" && inline >= 0:
		return nil, usagef("--%s cannot be combined with --config; put it in the file", inlineFlags[inline])
	case c.IsSet("listen") && !c.IsSet("backend"):
		return nil, usagef("--listen needs at least one --backend")
	case !c.IsSet("listen") && (c.IsSet("backend") || c.IsSet("protocol")):
		return nil, usagef("--backend and --protocol need --listen")
	case c.IsSet("run-hooks") && !c.IsSet("tunnel"):
		return nil, usagef("--run-hooks needs --tunnel")
	case path == "" && inline < 0:
		return nil, usagef("nothing to serve: give --config, or --listen and --backend, or --tunnel")
	}
	host, err := config.ProbeHost()
	if err != nil {
		return nil, err
	}
	flags := config.Flags{
		Workers:    optional(c, "workers"),
		Engine:     c.String("engine"),
		Steering:   c.String("steering"),
		Offload:    c.String("offload"),
		Interfaces: c.StringSlice("interface"),
		Listen:     c.StringSlice("listen"),
		Backends:   c.StringSlice("backend"),
		Protocol:   c.String("protocol"),
		Tunnels:    c.StringSlice("tunnel"),
		RunHooks:   c.Bool("run-hooks"),
	}
	return func() (*config.Config, error) {
		if source := running; source != nil {
			running = nil
			source.Restore(&host)
			return source.Load(path, flags, host)
		}
		// The rest stays as it was, or the defaults of [node] could shift.
		if now, err := config.ProbeHost(); err == nil {
			host.Addresses = now.Addresses
		}
		return config.Load(path, flags, host)
	}, nil
}

// inlineFlags stand in for a configuration file.
var inlineFlags = []string{"listen", "backend", "protocol", "tunnel", "run-hooks"}

func runDaemon(c *cli.Context) (err error) {
	ctx, stop := untilSignalled(c.Context)
	defer stop()
	hangups := make(chan os.Signal, 1)
	signal.Notify(hangups, syscall.SIGHUP)
	upgrades := make(chan os.Signal, 1)
	signal.Notify(upgrades, syscall.SIGUSR2)
	// Losing the log's reader must not end the forwarding.
	// Unlike signal.Ignore, this is not inherited by hooks.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	from, err := daemon.FindPredecessor(build())
	if err != nil {
		return err
	}
	defer func() { from.Fail(err) }()
	instance, err := chosenInstance(c)
	if err != nil {
		return err
	}
	log, flush, err := newLogger(c)
	if err != nil {
		return err
	}
	defer flush()
	load, err := configLoader(c, from.Running())
	if err != nil {
		return err
	}
	cfg, err := load()
	if err != nil {
		return err
	}
	fitLimits(cfg, log)
	if path := c.String("cpu-profile"); path != "" && from == nil {
		finish, failure := startProfile(path)
		if failure != nil {
			return fmt.Errorf("start the CPU profile: %w", failure)
		}
		defer func() { err = errors.Join(err, finish()) }()
	}
	return daemon.Run(ctx, cfg, daemon.Options{
		Instance: instance,
		PinDir:   cmp.Or(c.String("pin-dir"), instance.PinDir()),
		UAPIDir:  c.String("uapi-dir"),
		Build:    build(),
		Log:      log,
		StateDir: cmp.Or(c.String("state-dir"), instance.StateDir()),
		Load:     load,
		Hangups:  hangups,
		Upgrades: upgrades,
		From:     from,

		SpeakerArgs: speakerArgs(c),
	})
}

// untilSignalled ends at SIGTERM or SIGINT.
func untilSignalled(ctx context.Context) (context.Context, context.CancelFunc) {
	return signal.NotifyContext(ctx, syscall.SIGTERM, syscall.SIGINT)
}

func startProfile(path string) (finish func() error, err error) {
	f, err := os.Create(path)
	if err != nil {
		return nil, err
	}
	if err := pprof.StartCPUProfile(f); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return func() error {
		pprof.StopCPUProfile()
		return f.Close()
	}, nil
}

func demoCommand() *cli.Command {
	return &cli.Command{
		Name:  "demo",
		Usage: "show weir at work in throwaway network namespaces",
		Flags: []cli.Flag{boolFlag("pop", "show three nodes behind a router instead; needs BIRD 2")},
		Action: func(c *cli.Context) error {
			ctx, stop := untilSignalled(c.Context)
			defer stop()
			self, err := os.Executable()
			if err != nil {
				return fmt.Errorf("find the weir binary: %w", err)
			}
			if c.Bool("pop") {
				return lab.POP(ctx, self, c.App.Writer)
			}
			return lab.Demo(ctx, self, c.App.Writer)
		},
	}
}
