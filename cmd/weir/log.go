package main

import (
	"log/slog"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/logging"
	"weir/cmd/internal/text"
)

var logLevels = map[string]slog.Level{"debug": slog.LevelDebug, "info": slog.LevelInfo, "warn": slog.LevelWarn, "error": slog.LevelError}

func logFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "log-format", Usage: "the log's `FORMAT`: text or json", Value: "text", EnvVars: []string{"WEIR_LOG_FORMAT"}},
		&cli.StringFlag{Name: "log-level", Usage: "the lowest `LEVEL` to log: debug, info, warn or error", Value: "info", EnvVars: []string{"WEIR_LOG_LEVEL"}},
	}
}

// newLogger also returns a function to call before the exit.
func newLogger(c *cli.Context) (log *slog.Logger, flush func(), err error) {
	level, known := logLevels[c.String("log-level")]
	if !known {
		return nil, nil, usagef("--log-level wants debug, info, warn or error, not %s", text.Quote(c.String("log-level")))
	}
	var out slog.Handler
	switch options := (&slog.HandlerOptions{Level: level}); c.String("log-format") {
	case "text":
		out = slog.NewTextHandler(c.App.ErrWriter, options)
	case "json":
		out = slog.NewJSONHandler(c.App.ErrWriter, options)
	default:
		return nil, nil, usagef("--log-format wants text or json, not %s", text.Quote(c.String("log-format")))
	}
	limited, flush := logging.Limit(out)
	return slog.New(limited), flush, nil
}
