package workload

import (
	"fmt"

	"weir/internal/spec"
	"weir/tools/bench/internal/contestant"
	"weir/tools/bench/internal/report"
)

var (
	kpps        = unit{"kpps", 1e-3}
	tcpGoodput  = unit{"Gbit", 8e-9}
	bulkGoodput = unit{"Gbit", bulkSize * 8e-9}
)

type specs = []contestant.Spec

// Workloads lists every workload. engine is that of the contestant "weir".
func (b *Bench) Workloads(engine spec.Engine) []Workload {
	var (
		nginx  = contestant.Spec{Name: "nginx", Program: contestant.Nginx}
		wgGo   = contestant.Spec{Name: "wireguard-go", Program: contestant.WireGuardGo}
		weir   = contestant.Spec{Name: report.URing, Program: contestant.Weir, Engine: engine}
		mmsg   = contestant.Spec{Name: report.Mmsg, Program: contestant.Weir, Engine: spec.EngineMmsg}
		sqpoll = contestant.Spec{Name: report.SQPoll, Program: contestant.Weir, Engine: spec.EngineSQPoll}
		noGSO  = contestant.Spec{Name: report.NoGSO, Program: contestant.Weir, Engine: spec.EngineMmsg, NoGSO: true}

		xdp, tc, two, few, many = weir, weir, weir, weir, weir
	)
	xdp.Offload, tc.Offload, two.Workers = contestant.XDP, contestant.TC, 2
	few.Name, few.Peers = "weir-few", max(b.Peers/10, 1)
	many.Peers = b.Peers
	return []Workload{
		{Name: report.Small, Contestants: specs{nginx, weir}, unit: kpps, targets: []float64{1.6}, open: relayRate(small), Remote: true},
		{Name: report.Bulk, Contestants: specs{nginx, weir}, unit: kpps, targets: []float64{3.3}, open: relayRate(bulk), Remote: true},
		{Name: report.SmallXDP, Contestants: specs{nginx, xdp}, unit: kpps, targets: []float64{3.5}, open: relayRate(small), Remote: true},
		{Name: report.BulkTC, Contestants: specs{nginx, tc}, unit: kpps, targets: []float64{7}, open: relayRate(bulk), Remote: true},
		{Name: report.TunnelSmall, Contestants: withPeers(few.Peers, wgGo, weir), unit: kpps, targets: []float64{3, 3.9}, open: tunnelRate},
		{Name: report.TunnelUp, Contestants: withPeers(1, wgGo, weir), unit: tcpGoodput, targets: []float64{1.5, 2}, open: stream(false)},
		{Name: report.TunnelDown, Contestants: withPeers(1, wgGo, weir), unit: tcpGoodput, targets: []float64{1.5, 1.6}, open: stream(true)},
		{Name: report.Handshakes, Contestants: withPeers(1000, wgGo, weir), unit: unit{"handshakes", 1}, targets: []float64{2}, open: handshakes},
		{Name: report.Latency, Contestants: specs{nginx, mmsg, weir}, unit: unit{"round trips", 1}, open: delays(roundTrips, nginx)},
		{Name: report.Syscalls, Contestants: specs{mmsg, weir, sqpoll}, unit: kpps, rounds: 3, open: relaySyscalls},
		{Name: report.TunnelSyscalls, Contestants: withPeers(1000, mmsg, weir, sqpoll), unit: kpps, rounds: 3, open: tunnelSyscalls(2)},
		{Name: report.Flows, Contestants: specs{two}, rounds: 1, open: flowMemory},

		{Name: report.PeersMemory, Contestants: withPeers(b.Peers, two), unit: kpps, open: tunnelRate, Extra: true},
		{Name: report.Upgrade, Contestants: withPeers(b.Peers, two), rounds: 3, open: upgradePause, Extra: true},
		{Name: report.PeersRate, Contestants: specs{few, many}, unit: kpps, targets: []float64{0.7}, open: tunnelRate, Extra: true},
		{Name: report.ClaimPeers, Contestants: withPeers(b.Peers, mmsg, sqpoll), unit: kpps, open: tunnelSyscalls(1), Extra: true},
		{Name: report.ClaimLatency, Contestants: specs{mmsg, sqpoll}, unit: unit{"round trips", 1}, open: delays(roundTrips, nginx), Extra: true},
		{Name: report.ClaimGSO, Contestants: specs{noGSO, mmsg}, unit: bulkGoodput, open: bulkStackWork, Extra: true},
		{Name: report.ClaimJitter, Contestants: specs{noGSO, mmsg}, unit: kpps, open: delays(oneWayTrains, noGSO), Extra: true},
		{Name: report.Sweep, Contestants: b.sweep(nginx, weir), unit: kpps, open: relayRate(small), Extra: true, Remote: true},
	}
}

func withPeers(peers int, list ...contestant.Spec) specs {
	for i := range list {
		list[i].Peers = peers
	}
	return list
}

// sweep doubles the workers of each contestant up to the device's CPUs, and
// to two at the least.
func (b *Bench) sweep(contestants ...contestant.Spec) (list specs) {
	most := max(len(b.DeviceCPUs), 2)
	if b.Remote != nil {
		most = b.Remote.CPUs
	}
	for workers := 1; ; workers = min(2*workers, most) {
		for _, s := range contestants {
			s.Name, s.Workers = fmt.Sprintf("%s-%d", s.Name, workers), workers
			list = append(list, s)
		}
		if workers == most {
			return list
		}
	}
}
