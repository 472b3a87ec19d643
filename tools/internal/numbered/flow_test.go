package numbered

import (
	"net"
	"net/netip"
	"slices"
	"testing"

	"weir/internal/netlab/labtest"
)

func TestMain(m *testing.M) { labtest.Main(m) }

// The end-to-end tests are only as good as this bookkeeping.
func TestFaultsAreReported(t *testing.T) {
	for name, c := range map[string]struct {
		replies func(d [][]byte) [][]byte
		want    Report
	}{
		"none":      {func(d [][]byte) [][]byte { return d }, Report{}},
		"loss":      {func(d [][]byte) [][]byte { return d[1:] }, Report{Lost: 1}},
		"duplicate": {func(d [][]byte) [][]byte { return [][]byte{d[0], d[0], d[1], d[2]} }, Report{Duplicated: 1}},
		"swap":      {func(d [][]byte) [][]byte { return [][]byte{d[1], d[0], d[2]} }, Report{Reordered: 1}},
		"cut":       {func(d [][]byte) [][]byte { return append([][]byte{d[0][:99]}, d...) }, Report{Damaged: 1}},
		"flip":      {func(d [][]byte) [][]byte { d[0][99]++; return d }, Report{Damaged: 1, Lost: 1}},
		"new port":  {func(d [][]byte) [][]byte { d[2][pathAt+17]++; return d }, Report{Rerouted: 1}},
	} {
		t.Run(name, func(t *testing.T) {
			ns, addr := labtest.NS(t), netip.MustParseAddrPort("127.0.0.1:7")
			server, err := ns.ListenUDP(addr)
			labtest.Must(t, err)
			defer server.Close()
			client, err := ns.DialUDP(addr)
			labtest.Must(t, err)
			defer client.Close()
			flow := NewFlow(client, Shape{Size: 100, Window: 3, Train: 3})
			report := make(chan Report, 1)
			go func() { report <- flow.Exchange(3) }()

			var received [][]byte
			for buf := make([]byte, 200); len(received) < 3; {
				n, err := server.Read(buf)
				labtest.Must(t, err)
				received = append(received, slices.Clone(buf[:n]))
			}
			for _, reply := range c.replies(received) {
				_, err := server.WriteToUDP(reply, client.LocalAddr().(*net.UDPAddr))
				labtest.Must(t, err)
			}
			labtest.Eventually(t, "the replies", func() bool { return flow.Answered() == 3-c.want.Lost })
			labtest.Must(t, client.Close()) // rather than wait for what is lost
			c.want.Sent = 3
			if got := <-report; got != c.want || (got.Err() == nil) != (name == "none") {
				t.Errorf("got %+v (%v), want %+v", got, got.Err(), c.want)
			}
		})
	}
}
