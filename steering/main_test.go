package steering

import (
	"testing"

	"weir/internal/inet"
	"weir/internal/netlab/labtest"
	"weir/internal/stats"
)

func TestMain(m *testing.M) { labtest.Main(m) }

var testKey = inet.Key{0x0706050403020100, 0xfedcba9876543210}

// load loads the programs for the length of the test: by default for four
// workers and 1,024 buckets.
func load(t testing.TB, c Config) *Kernel {
	t.Helper()
	labtest.NeedBPF(t)
	if c.Workers == 0 {
		c.Workers, c.Buckets = 4, 1024
	}
	c.Key = testKey
	k, err := Load(c)
	labtest.Must(t, err)
	t.Cleanup(func() { labtest.Must(t, k.Close()) })
	return k
}

func snapshot(t testing.TB, k *Kernel) stats.Kernel {
	t.Helper()
	s, err := k.Stats()
	labtest.Must(t, err)
	return s
}
