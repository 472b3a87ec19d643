package main

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"weir/tools/bench/internal/report"
)

const (
	docsFile  = "docs/performance.md"
	chartFile = "docs/performance.svg"
)

// measure runs a plan and prints its tables. A workload that fails is reported,
// and the rest still run.
func (o *options) measure(ctx context.Context, plan []entry, machine string) (failure error) {
	saved, err := report.Load(o.results)
	if err != nil {
		return err
	}
	var fresh report.Results
	for _, e := range plan {
		run, err := o.bench.Run(ctx, e.Workload, e.chosen)
		if ctx.Err() != nil {
			failure = ctx.Err()
			break
		}
		if err != nil {
			fmt.Fprintf(os.Stderr, "bench: %s: %v\n", e.Name, err)
			failure = errReported
			continue
		}
		run.Command, run.Machine, run.Date = command(os.Args[1:]), machine, time.Now().Format(time.DateOnly)
		fresh = fresh.With(run)
		if len(e.chosen) < len(e.Contestants) || o.quick {
			continue
		}
		saved = saved.With(run)
		if err := saved.Save(o.results); err != nil {
			return err
		}
	}
	for _, table := range fresh.Tables() {
		fmt.Print("\n", table)
	}
	return failure
}

// command is how to repeat this run.
func command(args []string) string {
	words := []string{"go run ./tools/bench"}
	for _, arg := range args {
		if strings.ContainsAny(arg, " \t\"'[]") {
			arg = strconv.Quote(arg)
		}
		words = append(words, arg)
	}
	return strings.Join(words, " ")
}

func writeDocs(resultsFile string) error {
	results, err := report.Load(resultsFile)
	if err != nil {
		return err
	}
	if len(results) == 0 {
		return fmt.Errorf("%s has no results to write", resultsFile)
	}
	old, err := os.ReadFile(docsFile)
	if err != nil {
		return err
	}
	doc, err := report.Rewrite(string(old), results.Tables())
	if err != nil {
		return fmt.Errorf("rewrite %s: %w", docsFile, err)
	}
	if chart := results.Chart(); chart != "" {
		if err := os.WriteFile(chartFile, []byte(chart), 0o644); err != nil {
			return err
		}
	}
	return os.WriteFile(docsFile, []byte(doc), 0o644)
}
