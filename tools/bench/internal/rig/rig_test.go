package rig

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"testing"
	"time"

	"weir/internal/netlab"
	"weir/internal/netlab/labtest"
	"weir/tools/bench/internal/load"
	"weir/tools/bench/internal/sink"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// routed is a rig whose device only routes, and the way through it.
func routed(t *testing.T) (*Rig, load.Path, *load.Wire) {
	t.Helper()
	labtest.NeedBPF(t)
	r, err := New()
	labtest.Must(t, err)
	t.Cleanup(r.Close)
	path, err := r.Path(Port)
	labtest.Must(t, err)
	path.Target = netip.AddrPortFrom(Backend, Port)
	var wire *load.Wire
	labtest.Must(t, r.Clients.Do(func() (err error) {
		wire, err = load.OpenWire(path.Interface)
		return err
	}))
	t.Cleanup(wire.Close)
	return r, path, wire
}

func attach(t *testing.T, ns *netlab.NS, mode sink.Mode) *sink.Sink {
	t.Helper()
	s, err := Sink(ns, mode)
	labtest.Must(t, err)
	t.Cleanup(s.Close)
	return s
}

func TestFramesPassTheKernelsChecks(t *testing.T) {
	r, path, wire := routed(t)
	attach(t, r.Backends, sink.CountTC) // must leave another port alone
	path.Target = netip.AddrPortFrom(Backend, Port+1)
	conn, err := r.Backends.ListenUDP(path.Target)
	labtest.Must(t, err)
	defer conn.Close()
	labtest.Must(t, conn.SetDeadline(time.Now().Add(30*time.Second)))
	for size := range 8 {
		payload := bytes.Repeat([]byte{0xfe}, 125+size)
		frame := path.Frame(nil, 50_001, payload)
		labtest.Must(t, wire.Send(frame, len(frame)))
		buf := make([]byte, 2048)
		n, from, err := conn.ReadFromUDPAddrPort(buf)
		if err != nil || !bytes.Equal(buf[:n], payload) || from.String() != "10.4.0.2:10001" {
			t.Fatalf("%d bytes: got %d from %v, %v", len(payload), n, from, err)
		}
	}
}

func TestSinksCountEveryFrame(t *testing.T) {
	for _, mode := range []sink.Mode{sink.CountTC, sink.CountXDP} {
		r, path, wire := routed(t)
		far := attach(t, r.Backends, mode)
		source := load.NewCycle(wire, path, 100, 128)
		for burst := uint64(1); burst <= 5; burst++ {
			labtest.Must(t, source.Send())
			labtest.Eventually(t, "a burst to be counted", func() bool { return far.Packets() == burst*load.Burst })
		}
	}
}

func TestATrainCountsAsItsSegments(t *testing.T) {
	r, path, _ := routed(t)
	far := attach(t, r.Backends, sink.CountTC)
	var trains *load.Trains
	// From the device, whose link to the backends keeps a train whole.
	labtest.Must(t, r.Device.Do(func() (err error) {
		trains, err = load.OpenTrains(path.Target, 2, 40, 1400)
		return err
	}))
	defer trains.Close()
	labtest.Must(t, trains.Send())
	labtest.Eventually(t, "40 segments", func() bool { return far.Packets() == 40 })
}

func TestAnEchoIsTimed(t *testing.T) {
	r, path, wire := routed(t)
	attach(t, r.Backends, sink.Echo)
	near := attach(t, r.Clients, sink.CountTC)
	sent, err := load.Pace(1000, time.Minute, 3, func(number uint32) error {
		frame := path.Frame(nil, 0, binary.NativeEndian.AppendUint32(nil, number))
		return wire.Send(frame, len(frame))
	})
	labtest.Must(t, err)
	labtest.Eventually(t, "three echoes", func() bool { return near.Packets() == 3 })
	for i, at := range sent {
		if delay := near.Arrival(i+1) - at; delay <= 0 || delay > time.Minute {
			t.Errorf("packet %d took %v", i+1, delay)
		}
	}
	if got := near.Arrival(4); got != 0 {
		t.Errorf("a packet that was never sent arrived at %v", got)
	}
}
