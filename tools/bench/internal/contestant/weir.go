package contestant

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"weir/internal/spec"
)

// Status is a part of what weir status reports.
type Status struct {
	Flows     int               `json:"flows"`
	Drops     map[string]uint64 `json:"drops"`
	Fallbacks []struct {
		Feature, Using, Cause string
	} `json:"fallbacks"`
}

func (r *Running) weir(ctx context.Context, h Host, s Spec, job string) error {
	file, err := r.write("weir.toml", weirNode(h, s)+job)
	if err != nil {
		return err
	}
	name := filepath.Base(r.dir)
	args := []string{"run", "-c", file, "--instance", name, "--run-dir", r.runDir(), "--uapi-dir", r.dir}
	return r.run(ctx, h, exec.Command(h.Binaries[Weir], append(args, h.WeirFlags...)...), func() error {
		_, err := r.Status(ctx)
		return err
	})
}

func (r *Running) runDir() string { return filepath.Join(r.dir, "run") }

// Status asks weir for its state.
func (r *Running) Status(ctx context.Context) (status Status, err error) {
	client := http.Client{Timeout: 30 * time.Second, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", filepath.Join(r.runDir(), "control.sock"))
		},
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://weir/v1/status", nil)
	if err != nil {
		return status, err
	}
	response, err := client.Do(request)
	if err != nil {
		return status, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return status, fmt.Errorf("weir's status: %s", response.Status)
	}
	err = json.NewDecoder(response.Body).Decode(&status)
	return status, err
}

// weirNode asks for every mode by name, so that weir fails rather than falls
// back to another.
func weirNode(h Host, s Spec) string {
	var b strings.Builder
	workers := max(s.Workers, 1)
	fmt.Fprintf(&b, "[node]\nworkers = %d\ncpus = %s\n", workers, list(h.CPUs[:min(workers, len(h.CPUs))]))
	fmt.Fprintf(&b, "engine = %q\noffload = %q\nsteering = \"ebpf\"\n", cmp.Or(s.Engine, spec.EngineURing), cmp.Or(s.Offload, "off"))
	if s.Offload != "" {
		fmt.Fprintf(&b, "interfaces = %s\n", list(h.Interfaces))
	}
	if s.Engine == spec.EngineSQPoll {
		fmt.Fprintf(&b, "poller_cpus = %s\n", list(h.CPUs[len(h.CPUs)-1:]))
	}
	if s.NoGSO {
		b.WriteString("gso = false\n")
	}
	for _, line := range h.NodeKeys {
		fmt.Fprintln(&b, line)
	}
	return b.String()
}

func weirService(job Relay) string {
	return fmt.Sprintf("[[service]]\nname = \"bench\"\nlisten = [\"%s\"]\nbackends = %s\nidle_timeout = \"1h\"\n",
		job.Listen, list(job.Backends))
}

// list writes numbers, strings and addresses as TOML, which has JSON's arrays.
func list[T any](items []T) []byte {
	text, _ := json.Marshal(items) // cannot fail for these
	return text
}

func wgQuick(job Tunnel) string {
	var b strings.Builder
	fmt.Fprintf(&b, "[Interface]\nPrivateKey = %s\nListenPort = %d\nAddress = %s\nMTU = 1420\n", job.PrivateKey, job.Port, job.Address)
	for _, p := range job.Peers {
		fmt.Fprintf(&b, "\n[Peer]\nPublicKey = %s\nAllowedIPs = %s\n", p.PublicKey, p.Allowed)
		if p.Endpoint.IsValid() {
			fmt.Fprintf(&b, "Endpoint = %s\n", p.Endpoint)
		}
	}
	return b.String()
}
