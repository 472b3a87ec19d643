package tunnel

import (
	"testing"

	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/replay"
	"pgregory.net/rapid"
)

func TestWindowAgreesWithWireguardGo(t *testing.T) {
	steps := rapid.OneOf(rapid.IntRange(-3, 3), rapid.IntRange(-200, 200), rapid.IntRange(-8200, -8050), rapid.IntRange(-9000, 9000))
	rapid.Check(t, func(t *rapid.T) {
		var ours window
		var theirs replay.Filter
		try := func(counter uint64) {
			if got, want := ours.accept(counter), theirs.ValidateCounter(counter, device.RejectAfterMessages); got != want {
				t.Fatalf("counter %d: accepted %v, want %v", counter, got, want)
			}
		}
		for counter := range rapid.Uint64Range(0, 20000).Draw(t, "in turn") {
			try(counter)
		}
		if ours.seen != nil {
			t.Fatal("counters in turn made a bitmap")
		}
		for range 500 {
			try(ours.next + uint64(steps.Draw(t, "step")))
		}
		try(device.RejectAfterMessages - 1)
		try(device.RejectAfterMessages)
		try(0)
	})
}
