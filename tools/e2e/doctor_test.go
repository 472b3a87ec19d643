package e2e

import (
	"encoding/json"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"weir/internal/netlab/labtest"
)

type finding struct{ Check, Subject, Status, Detail, Fix string }

// doctor examines the node. Findings are by check and subject.
func (r *rig) doctor(config string) (findings map[string]finding, exit int) {
	r.t.Helper()
	var out, complaints strings.Builder
	argv := slices.Concat(r.wrapper, []string{r.binary, "doctor", "--json", "-c", config, "--run-dir", filepath.Join(r.dir, "run")})
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Stdout, cmd.Stderr = &out, &complaints
	err := r.Node.Run(cmd, r.setup...)
	var report struct{ Findings []finding }
	if json.Unmarshal([]byte(out.String()), &report) != nil {
		r.t.Fatalf("weir doctor: %v\n%s%s", err, &out, &complaints)
	}
	findings = map[string]finding{}
	for _, f := range report.Findings {
		findings[strings.TrimSpace(f.Check+" "+f.Subject)] = f
	}
	return findings, cmd.ProcessState.ExitCode()
}

func wantFindings(t *testing.T, findings map[string]finding, status string, names ...string) {
	t.Helper()
	for _, name := range names {
		if f := findings[name]; f.Status != status || (f.Fix != "") != (status == "warning" || status == "failure") {
			t.Errorf("%s: got %+v, want %s", name, f, status)
		}
	}
}

func TestDoctorsAdviceCures(t *testing.T) {
	t.Parallel()
	r := newRig(t, mode{"uring", "ebpf", "auto"})
	const odd = "a'b;$x*" // a shell must not see these
	r.run(r.Node, "ip", "link", "add", odd, "up", "type", "veth")
	r.must(r.Node.Sysctl("net/ipv4/ip_forward", "0"))
	r.run(r.Node, "nft", "table inet wall { chain input { type filter hook input priority 0; ct state established accept; }; }")
	squatter := r.listen(r.Node, v4.VIPs[0], 9)
	r.listen(r.Clients, v4.Clients[0], 0).send(squatter.addr(), []byte("tracked"))
	squatter.receive()
	r.settings["interfaces"] = list(odd)
	tables := r.newGateway(0).table() + "[[service]]\nname = 's'\nlisten = ['203.0.113.1:9', '203.0.113.77:9']\nbackends = '192.0.2.2:9'\n"
	config := r.write("doctor.toml", "[node]\ninterfaces = "+list(odd)+"\n"+tables)
	host := func() string { return r.run(r.Node, "ip", "-o", "link") + r.run(r.Node, "nft", "list", "ruleset") }
	links := len(strings.Split(host(), "\n"))

	findings, exit := r.doctor(config)
	wantFindings(t, findings, "ok", "capabilities", "io_uring uring", "io_uring sqpoll", "ebpf", "xdp", "tc", "tun", "udp_gso", "socket_buffers")
	wantFindings(t, findings, "failure", "port 203.0.113.1:9", "port 203.0.113.77:9")
	curable := []string{"conntrack", "forwarding IPv4", "offloads " + odd, "port 203.0.113.77:9"}
	wantFindings(t, findings, "warning", curable[:3]...)
	if after := host(); exit != 1 || len(strings.Split(after, "\n")) != links || !strings.Contains(findings["conntrack"].Detail, " 1 on weir's ports") {
		t.Errorf("exit %d, conntrack %+v, and the node is now:\n%s", exit, findings["conntrack"], after)
	}

	labtest.NeedProgram(t, "ethtool")
	for _, name := range curable {
		r.run(r.Node, "sh", "-c", "PATH=$PATH:/usr/sbin; "+strings.TrimPrefix(findings[name].Fix, "sudo "))
	}
	r.must(squatter.Close())
	r.start(tables) // its ports are no longer free, but they are weir's
	findings, exit = r.doctor(config)
	wantFindings(t, findings, "ok", append(curable, "port 203.0.113.1:9", "port 0.0.0.0:51820", "interface "+odd)...)
	if exit != 0 {
		t.Errorf("exit %d with %+v", exit, findings)
	}
}

func TestDoctorWithoutPrivilege(t *testing.T) {
	t.Parallel()
	r := newRig(t, plain)
	config := r.write("it's.toml", "[node]\nsteering = 'ebpf'\n"+service("s", at(9, v4.VIPs[0]), at(9, v4.Backends[0])))
	r.giveAway()
	r.wrapper = asNobody(t, "")
	findings, exit := r.doctor(config)
	wantFindings(t, findings, "warning", "capabilities")
	wantFindings(t, findings, "failure", "ebpf", "port 203.0.113.1:9")
	wantFindings(t, findings, "skipped", "xdp", "tc")
	if fix := findings["ebpf"].Fix; exit != 1 || !strings.HasSuffix(fix, `/it'\''s.toml'`) {
		t.Errorf("exit %d and advice %s; want 1, and the file quoted", exit, fix)
	}
}
