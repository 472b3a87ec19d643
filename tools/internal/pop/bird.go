package pop

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"weir/internal/netlab"
	"weir/tools/internal/node"
)

// BFDDeadline is the detection time that weir's defaults and the router's settings give.
const BFDDeadline = 3 * 300 * time.Millisecond

// FindBIRD looks in /usr/sbin too, which an ordinary user's PATH may lack.
func FindBIRD() (string, error) {
	for _, name := range []string{"bird", "/usr/sbin/bird"} {
		if path, err := exec.LookPath(name); err == nil {
			if out, _ := exec.Command(path, "--version").CombinedOutput(); !strings.Contains(string(out), "version 1.") {
				return path, nil
			}
		}
	}
	return "", errors.New("BIRD 2 is not installed; on Debian or Ubuntu, run: apt-get install --no-install-recommends bird2")
}

// BIRD is a running routing daemon.
type BIRD struct {
	*netlab.Process
	program, files string
}

// StartBIRD runs BIRD in ns, and waits until it answers.
func (p *POP) StartBIRD(ns *netlab.NS, name, config string) (*BIRD, error) {
	program, err := FindBIRD()
	if err != nil {
		return nil, err
	}
	b := &BIRD{program: program, files: filepath.Join(p.Dir, name)}
	if err := os.WriteFile(b.files+".conf", []byte("log stderr all;\n"+config), 0o600); err != nil {
		return nil, err
	}
	log, err := os.Create(b.files + ".log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd := exec.Command(program, "-f", "-c", b.files+".conf", "-s", b.files+".ctl")
	cmd.Stdout, cmd.Stderr = log, log
	if b.Process, err = ns.Start(cmd); err != nil {
		return nil, err
	}
	p.later(func() { _ = b.Stop(syscall.SIGKILL) })
	for deadline := time.After(patience); !strings.Contains(b.Log(), "Started"); {
		select {
		case <-time.After(5 * time.Millisecond):
			continue
		case <-b.Done():
		case <-deadline:
		}
		return nil, fmt.Errorf("BIRD did not start: %s", b.Log())
	}
	return b, nil
}

// Log is what BIRD has printed.
func (b *BIRD) Log() string {
	text, _ := os.ReadFile(b.files + ".log") // we made it
	return string(text)
}

// Ask runs a command of birdc's. A failure is part of the answer.
func (b *BIRD) Ask(command string) string {
	out, err := exec.Command(b.program+"c", "-s", b.files+".ctl", command).CombinedOutput()
	if err != nil {
		return fmt.Sprintf("%s(%v)", out, err)
	}
	return string(out)
}

const routerConfig = `
router id 198.51.100.129;
protocol device {}
protocol direct { ipv4; ipv6; }
protocol kernel { ipv4 { export where source = RTS_BGP; }; merge paths on; }
protocol kernel { ipv6 { export where source = RTS_BGP; }; merge paths on; }
protocol bfd { interface "*" { interval 300 ms; multiplier 3; }; }
filter from_node {
	if (65535, 0) ~ bgp_community then bgp_local_pref = 0;
	accept;
}
`

// StartRouter gives the router an IPv4 and an IPv6 session with each node.
// options returns the rest of a session's settings, such as Dialled.
func (p *POP) StartRouter(options func(n *Node, family int) string) (*BIRD, error) {
	var config strings.Builder
	config.WriteString(routerConfig)
	for _, n := range p.Nodes {
		for family, channel := range []string{"ipv4", "ipv6"} {
			fmt.Fprintf(&config, "protocol bgp %v_%s {\n\tlocal %v as %d; neighbor %v; direct; error wait time 1, 2;\n\t%s\n\t%s { import filter from_node; export none; };\n}\n",
				n, channel, n.Gateway[family], RouterASN, n.Own[family], options(n, family), channel)
		}
	}
	return p.StartBIRD(p.Router, "router", config.String())
}

// Dialled is the options of an eBGP session that the node opens.
const Dialled = "neighbor as 65001; passive on;"

// Neighbors is the keys of [anycast] that match Dialled, with more keys for each neighbour.
func (n *Node) Neighbors(more string) string {
	return fmt.Sprintf("asn = %d\nneighbors = [{ address = %q, asn = %d%s }, { address = %q, asn = %[3]d%[4]s }]\n",
		NodeASN, n.Gateway[0], RouterASN, more, n.Gateway[1])
}

// AwaitBFD waits until all of the node's sessions are established, with BFD up.
func (n *Node) AwaitBFD() error {
	for began := time.Now(); ; time.Sleep(100 * time.Millisecond) {
		prefixes, err := node.Ask[[]node.Prefix](n.Weir, "anycast", "list")
		waiting := slices.ContainsFunc(prefixes, func(p node.Prefix) bool {
			return slices.ContainsFunc(p.Neighbors, func(o node.Neighbor) bool { return o.State != "established" || o.BFD != "up" })
		})
		if err != nil || !waiting {
			return err
		}
		if time.Since(began) > patience {
			return fmt.Errorf("BFD did not come up on %v: %+v", n, prefixes)
		}
	}
}
