package main

import (
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/cmd/internal/doctor"
	"weir/cmd/internal/text"
)

func doctorCommand() *cli.Command {
	return remote(cli.Command{
		Name: "doctor", Usage: "check this host, and say how to fix what it lacks",
		Flags: []cli.Flag{&cli.StringFlag{Name: "config", Aliases: []string{"c"}, Usage: "also check what the configuration `FILE` needs"}},
	}, func(c *cli.Context, daemon api.Client) error {
		patient, err := admit(c, daemon)
		if err != nil {
			return err
		}
		report := doctor.Examine(patient)
		if err := show(c, report, describeReport); err != nil || report.Failures == 0 {
			return err
		}
		return fmt.Errorf("%s would keep weir from starting", text.Count(report.Failures, "failure"))
	})
}

func admit(c *cli.Context, daemon api.Client) (p doctor.Patient, err error) {
	host, err := config.ProbeHost()
	if err != nil {
		return p, err
	}
	path := c.String("config")
	p.Config, p.Command = config.Defaults(host), []string{os.Args[0], "run", "-c", "weir.toml"}
	if path != "" {
		if p.Config, err = config.Load(path, config.Flags{}, host); err != nil {
			return p, err
		}
		p.Command[3] = path
	}
	running, _ := api.Get[api.Status](c.Context, daemon, "status") // there need be no daemon
	for _, s := range running.Services {
		p.Serving = append(p.Serving, s.Listen...)
	}
	for _, t := range running.Tunnels {
		p.Serving = append(p.Serving, doctor.Wildcards(t.ListenPort)...)
	}
	return p, nil
}

func describeReport(w io.Writer, r doctor.Report) {
	for _, f := range r.Findings {
		status := string(f.Status)
		if f.Status == doctor.Warning || f.Status == doctor.Failure {
			status = strings.ToUpper(status)
		}
		fmt.Fprintf(w, "%-8s %-22s %s\n", status, text.Escape(f.Check+" "+f.Subject), text.Escape(f.Detail))
		if f.Fix != "" {
			fmt.Fprintf(w, "%8s $ %s\n", "", text.Escape(f.Fix))
		}
	}
	fmt.Fprintf(w, "\n%s, %s\n", text.Count(r.Warnings, "warning"), text.Count(r.Failures, "failure"))
}
