package daemon

import (
	"encoding/json"
	"fmt"
	"os"
	"testing"

	"weir/cmd/internal/config"
)

// lost lists the values of want that got lacks or has changed.
func lost(path string, want, got any) (paths []string) {
	switch want := want.(type) {
	case map[string]any:
		members, _ := got.(map[string]any)
		for name, value := range want {
			paths = append(paths, lost(path+"."+name, value, members[name])...)
		}
	case []any:
		items, _ := got.([]any)
		if len(items) != len(want) {
			return []string{path}
		}
		for i := range want {
			paths = append(paths, lost(fmt.Sprint(path, ".", i), want[i], items[i])...)
		}
	default:
		if want != got {
			return []string{path}
		}
	}
	return paths
}

// The fixture is what released versions send. Never edit it to make this pass.
func TestVersion1IsStillUnderstood(t *testing.T) {
	raw, err := os.ReadFile("testdata/daemon-v1.json")
	if err != nil {
		t.Fatal(err)
	}
	var l legacy
	if err := json.Unmarshal(raw, &l); err != nil {
		t.Fatal(err)
	}
	again, err := json.Marshal(l)
	var want, got any
	if err != nil || json.Unmarshal(raw, &want) != nil || json.Unmarshal(again, &got) != nil {
		t.Fatal("encode it again:", err)
	}
	if paths := lost("", want, got); len(paths) > 0 {
		t.Errorf("these are no longer read: %v", paths)
	}

	// None of its files exists here.
	var host config.Host
	l.Config.Restore(&host)
	cfg, err := l.Config.Load("/etc/weir/weir.toml", config.Flags{}, host)
	if err != nil {
		t.Fatal(err)
	}
	if w := cfg.Node.Workers; len(w.CPUs) != 2 || w.Buckets != 1024 {
		t.Errorf("%d workers and %d buckets; a running node has 2 and 1024, and an upgrade cannot change them", len(w.CPUs), w.Buckets)
	}
	if cfg.Tunnels[0].Name != "wg0" || cfg.Anycast.Speaker.Neighbors[0].Password != "example" {
		t.Errorf("the tunnel is %q, or the neighbour's password is lost", cfg.Tunnels[0].Name)
	}
}
