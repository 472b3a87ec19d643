package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"weir/internal/netlab/labtest"
	"weir/tools/internal/numbered"
)

// Both are on the loopback of the test's node.
const (
	metricsAddress    = "127.0.0.1:9470"
	prometheusAddress = "127.0.0.1:9090"
)

const monitoringDir = "../packaging/monitoring/"

// get asks a server on the node, or with no address the control socket.
func (r *rig) get(address, path string) (status int, body string) {
	r.t.Helper()
	network := "tcp"
	if address == "" {
		network, address = "unix", filepath.Join(r.weir.RunDir(), "control.sock")
	}
	client := http.Client{Timeout: patience, Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(context.Context, string, string) (conn net.Conn, err error) {
			err = r.Node.Do(func() (err error) {
				conn, err = net.Dial(network, address)
				return err
			})
			return conn, err
		},
	}}
	response, err := client.Get("http://node" + path)
	r.must(err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	r.must(err)
	return response.StatusCode, string(text)
}

// samples maps each series, as it is written, to its value.
type samples map[string]float64

func (r *rig) scrape() samples {
	r.t.Helper()
	_, page := r.get("", "/metrics")
	all := samples{}
	for line := range strings.Lines(page) {
		if at := strings.LastIndexByte(line, ' '); line[0] != '#' {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[at:]), 64)
			r.must(err)
			all[line[:at]] = value
		}
	}
	return all
}

// sum adds up the series that start with "weir_" and prefix.
func (s samples) sum(prefix string) (total int) {
	for series, value := range s {
		if strings.HasPrefix(series, "weir_"+prefix) {
			total += int(value)
		}
	}
	return total
}

func (s samples) dropped(reason string) int { return s.sum(`dropped_packets_total{reason="` + reason) }

// unaccounted is what has come in, less what has gone out or ended.
func (s samples) unaccounted() int {
	return s.sum("received_packets") + s.sum("originated_packets") -
		s.sum("sent_packets") - s.sum("dropped_packets") - s.sum("absorbed_packets") - s.sum("waiting_packets")
}

func TestMetricsAccountForEveryPacket(t *testing.T) {
	each(t, []mode{plain, tuned, {"uring", "ebpf", "tc"}}, func(t *testing.T, r *rig) {
		g := r.newGateway(0)
		peers := g.addCrowd(3)
		r.settings["metrics"] = quote(metricsAddress)
		r.start(r.echoService(v4, "deny = "+list(v4.Clients[1])), g.table())
		r.echo(r.Node, at(echoPort, g.host(1)[0])...)

		r.exchange(50, r.open(2, vip(v4, echoPort), small)...)
		outer, stranger := peers.connect(g.endpoint()), r.listen(r.Clients, v4.Clients[1], 0)
		inside := netip.AddrPortFrom(g.host(1)[0], echoPort)
		for range 5 {
			stranger.send(vip(v4, echoPort), random(40))
			stranger.send(g.endpoint(), random(10))
			peers.send(outer, 0, r.udpPacket(at(9, peers.addrs[1][0])[0], inside, 0, random(100)))
			peers.send(outer, 0, r.udpPacket(at(9, peers.addrs[0][0])[0], inside, 0, random(100)))
			peers.receive(outer)
		}
		var s samples
		r.eventually("every packet to be accounted for", func() bool {
			s = r.scrape()
			return s.dropped("denied") == 5 && s.dropped("malformed") == 5 && s.dropped("source_not_allowed") == 5 && s.unaccounted() == 0
		})
		if got, want := s.sum("forwarding_latency_seconds_count"), s.sum("worker_received_packets"); got != want || got == 0 {
			t.Errorf("the histogram has %d packets, and the workers read %d", got, want)
		}
		if s.sum("sent_packets") < 200 || s.sum("handshakes") != 3 || s.sum("flows") != 2 || s.sum("backend_up") != 3 || s.sum("peer_") != 0 {
			t.Errorf("scraped %v", s)
		}

		_, page := r.get(metricsAddress, "/metrics")
		for _, client := range v4.Clients {
			if strings.Contains(page, client.String()) {
				t.Errorf("the metrics name the client %s", client)
			}
		}
		lint := exec.Command(labtest.NeedProgram(t, "promtool"), "check", "metrics")
		lint.Stdin = strings.NewReader(page)
		if out, err := lint.CombinedOutput(); err != nil {
			t.Errorf("promtool: %v\n%s", err, out)
		}
		if status, _ := r.get(metricsAddress, "/debug/pprof/heap"); status != http.StatusNotFound {
			t.Errorf("a profile that nobody turned on has status %d", status)
		}
		if status, _ := r.get(metricsAddress, "/v1/status"); status != http.StatusNotFound {
			t.Errorf("a control route has status %d on the metrics listener", status)
		}
	})
}

func TestSocketDropsAreCountedOnce(t *testing.T) {
	each(t, []mode{plain, {"uring", "hash", "off"}}, func(t *testing.T, r *rig) {
		const burst = 3000
		r.settings["socket_buffer"] = `"64KiB"`
		r.start(service("s", at(9, v4.VIPs[0]), at(9, v4.Backends[0])))
		up, down := r.call(r.listen(r.Clients, v4.Clients[0], 0), vip(v4, 9), r.listen(r.Backends, v4.Backends[0], 9))
		before := r.scrape().sum("received_packets")
		r.whileStalled(func() {
			for range burst {
				up.sender.send(up.to, random(100))
			}
		})
		var lost int
		r.eventually("each datagram to be received or counted", func() bool {
			s := r.scrape()
			lost = s.sum("socket_drops")
			return s.sum("received_packets")-before+lost == burst
		})
		for range 3 {
			for range 20 {
				down.carry(random(100))
			}
			if s := r.scrape(); lost == 0 || s.sum("socket_drops") != lost || s.unaccounted() != 0 {
				t.Errorf("%d socket drops became %d, and %d packets are unaccounted for", lost, s.sum("socket_drops"), s.unaccounted())
			}
		}
		if e := r.explain(up.sender.addr()); len(e.NodeDrops) != 1 || e.NodeDrops[0].Packets != lost {
			t.Errorf("explain shows the node's drops as %+v, want %d", e.NodeDrops, lost)
		}
	})
}

func TestReadinessFollowsTheBackends(t *testing.T) {
	t.Parallel()
	r := newRig(t, plain)
	r.settings["metrics"], r.settings["pprof"] = quote(metricsAddress), "true"
	backend := at(9, v4.Backends[0])
	r.start(service("s", at(9, v4.VIPs[0]), backend))
	want := func(path string, wantStatus int, phrase string) {
		t.Helper()
		for _, address := range []string{metricsAddress, ""} {
			if status, body := r.get(address, path); status != wantStatus || !strings.Contains(body, phrase) {
				t.Errorf("%s%s: %d %.80q, want %d and %q", address, path, status, body, wantStatus, phrase)
			}
		}
	}
	want("/readyz", http.StatusOK, "ok")
	want("/debug/pprof/goroutine?debug=1", http.StatusOK, "goroutine profile")
	r.cli("backend", "drain", "s/"+backend[0].String())
	want("/readyz", http.StatusServiceUnavailable, "service s has no healthy backend")
	want("/healthz", http.StatusOK, "ok")
	want("/metrics", http.StatusOK, `weir_backend_drained{backend="`+backend[0].String()+`",service="s"} 1`)
	r.cli("backend", "enable", "s/"+backend[0].String())
	want("/readyz", http.StatusOK, "ok")
}

// dashboardQueries returns them as Grafana would send them.
func dashboardQueries(t *testing.T) (queries []string) {
	t.Helper()
	text, err := os.ReadFile(monitoringDir + "dashboard.json")
	labtest.Must(t, err)
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	labtest.Must(t, json.Unmarshal(text, &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, strings.NewReplacer("$instance", ".*", "$__rate_interval", "1m").Replace(target.Expr))
		}
	}
	return queries
}

func TestDashboardAndAlertsWorkInPrometheus(t *testing.T) {
	t.Parallel()
	r := newRig(t, mode{"uring", "ebpf", "tc"})
	g := r.newGateway(0)
	g.addCrowd(2)
	r.settings["metrics"], r.settings["peer_metrics"] = quote(metricsAddress), "true"
	r.start(r.echoService(v4), g.table(), fmt.Sprintf("[anycast]\nprefixes = %s\nasn = 65001\nrouter_id = %q\nneighbors = [{ address = %q, asn = 65000 }]\n",
		list(host(v4.VIPs[0])), v4.Front, v4.Clients[0]))
	if s := r.scrape(); s.sum("peer_info") != 2 {
		t.Errorf("%d peers have series, want 2", s.sum("peer_info"))
	}
	rules, err := filepath.Abs(monitoringDir + "alerts.yml")
	r.must(err)
	r.run(r.Node, "promtool", "check", "rules", rules)
	r.run(r.Node, "promtool", "test", "rules", monitoringDir+"alerts_test.yml")
	config := r.write("prometheus.yml", fmt.Sprintf("{global: {scrape_interval: 1s}, rule_files: [%q], scrape_configs: [{job_name: weir, static_configs: [{targets: [%q]}]}]}", rules, metricsAddress))
	r.spawn(r.Node, exec.Command(labtest.NeedProgram(t, "prometheus"), "--config.file", config, "--storage.tsdb.path", t.TempDir(),
		"--web.listen-address", prometheusAddress), "ready to receive web requests")

	pending := map[string]bool{}
	for _, query := range dashboardQueries(t) {
		pending[query] = true
	}
	alerts, err := os.ReadFile(rules)
	r.must(err)
	for _, name := range regexp.MustCompile(`weir_\w+`).FindAllString(string(alerts), -1) {
		pending[name] = true
	}
	delete(pending, "weir_fallback") // a node may well have none
	t.Cleanup(func() {
		for query := range pending {
			t.Errorf("no result for %s", query)
		}
	})
	flow, stranger := r.open(1, vip(v4, echoPort), small), r.listen(r.Clients, v4.Clients[1], 0)
	r.eventually("every query to have a result", func() bool {
		r.exchange(1, flow...)
		stranger.send(g.endpoint(), random(10))
		r.exchange(1, numbered.NewFlow(r.dial(vip(v4, echoPort)), small)) // too young to be offloaded
		for query := range pending {
			status, body := r.get(prometheusAddress, "/api/v1/query?query="+url.QueryEscape(query))
			if status != http.StatusOK {
				t.Fatalf("%s: %s", query, body)
			}
			if !strings.Contains(body, `"value":`) || strings.Contains(body, "NaN") {
				return false
			}
			delete(pending, query)
		}
		return true
	})
}
