// Package doctor finds out what this host offers weir, and how to get the rest.
// It changes nothing on the host: features are tried on objects that are
// attached to nothing, or in a network namespace that ends with the trial.
package doctor

import (
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"weir/cmd/internal/config"
)

// Status says how much a finding matters.
type Status string

// The statuses.
const (
	OK      Status = "ok"
	Skipped Status = "skipped" // it cannot be told from here
	Warning Status = "warning" // weir runs, but slower or with less
	Failure Status = "failure" // weir will not start
)

// Finding is the result of one check. Its JSON is a promise to users.
type Finding struct {
	Check   string `json:"check"`
	Subject string `json:"subject,omitempty"` // a device, an address or a family
	Status  Status `json:"status"`
	Detail  string `json:"detail"`
	Fix     string `json:"fix,omitempty"` // a shell command
}

// Report is all the findings.
type Report struct {
	Findings []Finding `json:"findings"`
	Warnings int       `json:"warnings"`
	Failures int       `json:"failures"`
}

// Patient is the node that is to run here.
type Patient struct {
	*config.Config
	Command []string         // that would run it
	Serving []netip.AddrPort // what its daemon has bound, if that runs already
}

type exam struct {
	Patient
	Report
	caps capabilities
}

// Examine runs every check.
func Examine(p Patient) Report {
	e := &exam{Patient: p, caps: effectiveCapabilities()}
	for _, check := range []func(){
		e.privilege, e.engines, e.ebpf, e.bpffs, e.inNamespace,
		e.openFiles, e.lockedMemory, e.cgroup, e.socketBuffers,
		e.conntrack, e.forwarding, e.devices, e.ports,
	} {
		check()
	}
	return e.Report
}

// topic adds the findings of one check.
type topic struct {
	report         *Report
	check, subject string
}

func (e *exam) on(check string, subject ...string) topic {
	return topic{&e.Report, check, strings.Join(subject, " ")}
}

func (t topic) add(status Status, fix, format string, args ...any) {
	t.report.Findings = append(t.report.Findings, Finding{t.check, t.subject, status, fmt.Sprintf(format, args...), fix})
}

func (t topic) ok(format string, args ...any)   { t.add(OK, "", format, args...) }
func (t topic) skip(format string, args ...any) { t.add(Skipped, "", format, args...) }

func (t topic) warn(fix, format string, args ...any) {
	t.report.Warnings++
	t.add(Warning, fix, format, args...)
}

func (t topic) fail(fix, format string, args ...any) {
	t.report.Failures++
	t.add(Failure, fix, format, args...)
}

// lack reports something missing: a failure if the configuration depends on it.
func (t topic) lack(needed bool, fix, format string, args ...any) {
	if needed {
		t.fail(fix, format, args...)
	} else {
		t.warn(fix, format, args...)
	}
}

// sysctl reads a number, or gives -1.
func sysctl(name string) int {
	raw, _ := os.ReadFile("/proc/sys/" + strings.ReplaceAll(name, ".", "/"))
	n, err := strconv.Atoi(strings.TrimSpace(string(raw)))
	if err != nil {
		return -1
	}
	return n
}
