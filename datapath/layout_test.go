package datapath

import (
	"encoding/json"
	"net/netip"
	"reflect"
	"testing"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/relay"
	"weir/internal/handover/layout"
	"weir/internal/spec"
	"weir/internal/stats"
)

func TestHandOverRecordsKeepTheirLayout(t *testing.T) {
	layout.Keeps[packetRecord](t, `remote:0+24 local:24+16 size:40+4 segment:44+4 socket:48+4 tun:52+1 tos:53+1`)
}

// Types of other packages are in these messages, under their fields' names.
func TestFormatOneCountersAreRead(t *testing.T) {
	const released = `{"moves":1,"tun_drops":2,"workers":[{"in":{"Packets":3,"Bytes":4},"out":{"Packets":5,"Bytes":6},
		"handoffs":7,"drops":{"replay":8},"socket_drops":{"9":10},
		"tunnels":{"Absorbed":11,"Originated":12,"Staged":13,"Handshakes":14},
		"up":[{"Packets":15,"Bytes":16}],"down":[{"Packets":17,"Bytes":18}]}]}`
	want := counterState{Moves: 1, TunDrops: 2, Workers: []workerState{{
		In: stats.Traffic{Packets: 3, Bytes: 4}, Out: stats.Traffic{Packets: 5, Bytes: 6},
		Handoffs: 7, Drops: map[string]uint64{"replay": 8}, SocketDrops: map[uint32]uint32{9: 10},
		Tunnels: stats.TunnelCounts{Absorbed: 11, Originated: 12, Staged: 13, Handshakes: 14},
		Up:      []stats.Traffic{{Packets: 15, Bytes: 16}}, Down: []stats.Traffic{{Packets: 17, Bytes: 18}},
	}}}
	var got counterState
	if err := json.Unmarshal([]byte(released), &got); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}

func TestFormatOneNodeIsRead(t *testing.T) {
	const released = `{"workers":2,"owners":"AAE=","indexes":"BA==",
		"listeners":[{"id":1,"address":"[::]:51820","tunnel":2,"fragments":2}],
		"tunnels":[{"id":2,"name":"wg0","index":3,"private_key":[4],"mtu":1420,"port":51820,"any_port":true,"mark":5,"no_uso":"why","writer":true}],
		"slots":[{"service":"dns","address":"192.0.2.1:53","evict_from":6,"evict_over":7}]}`
	want := nodeState{
		Workers: 2, Owners: []uint8{0, 1}, Indexes: []byte{4},
		Listeners: []listenerState{{1, netip.MustParseAddrPort("[::]:51820"), 2, uint8(engine.FragmentAnywhere)}},
		Tunnels:   []tunnelState{{2, "wg0", 3, spec.Key{4}, 1420, 51820, true, 5, "why", true}},
		Slots:     []relay.SlotState{{Service: "dns", Address: netip.MustParseAddrPort("192.0.2.1:53"), EvictFrom: 6, EvictOver: 7}},
	}
	var got nodeState
	if err := json.Unmarshal([]byte(released), &got); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, %v; want %+v", got, err, want)
	}
}
