package main

import (
	"flag"
	"slices"
	"strings"
	"testing"
)

func TestPlan(t *testing.T) {
	for args, want := range map[string]string{
		"-workloads bulk,small":                            "small/nginx small/weir bulk/nginx bulk/weir",
		"-workloads latency -quick":                        "latency/weir",
		"-workloads small,flows -contestants nginx -quick": "small/nginx",
		"-workloads sweep":                                 "sweep/nginx-1 sweep/weir-1 sweep/nginx-2 sweep/weir-2",
		"-contestants weir-sqpoll":                         "syscalls/weir-sqpoll tunnel-syscalls/weir-sqpoll",
		"-workloads none":                                  "",
		"-workloads smal":                                  "error",
		"-workloads small -contestants wireguard-go":       "error",
	} {
		var o options
		flags := flag.NewFlagSet("", flag.ContinueOnError)
		o.register(flags, "", 1)
		if err := flags.Parse(strings.Fields(args)); err != nil {
			t.Fatal(err)
		}
		plan, err := o.plan()
		var got []string
		for _, e := range plan {
			for _, c := range e.chosen {
				got = append(got, e.Name+"/"+c.Name)
			}
		}
		if err != nil {
			got = []string{"error"}
		}
		if got := strings.Join(got, " "); got != want {
			t.Errorf("%s: got %q, want %q", args, got, want)
		}
	}
}

func TestCPUList(t *testing.T) {
	var cpus []int
	if err := cpuList(&cpus)("5,1-3,2"); err != nil || !slices.Equal(cpus, []int{5, 1, 2, 3}) {
		t.Errorf("got %v, %v", cpus, err)
	}
	for _, bad := range []string{"", "3-1", "-1", "1,", "0-1024", "x"} {
		if cpuList(&cpus)(bad) == nil {
			t.Errorf("no error for %q", bad)
		}
	}
}
