package wgconf

import (
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"syscall"
	"testing"

	"pgregory.net/rapid"
)

func TestWithout(t *testing.T) {
	const one, two = "[Peer]\nPublicKey = $1\n", "[Peer]\nPublicKey = $2\n"
	for source, want := range map[string]string{
		"\n# staff\n\n# mara\n" + one + "\n# tom\n" + two:    "\n# staff\n\n# tom\n" + two,
		"\n" + two + "\n" + one:                              "\n" + two,
		one + two + one + "AllowedIPs = 10.0.0.1":            two,
		"# BEGIN_PEER a\n" + one + "# END_PEER a\n" + two:    two,
		"# staff\n# mara\n" + one + two:                      "# staff\n\n" + two,
		one + "# the end\n":                                  "# the end\n",
		one + "[Interface]\nListenPort = 1\n":                "[Interface]\nListenPort = 1\n",
		"# staff\n[Peer] # a\n# b\nPublicKey = $1\n\n" + two: "# staff\n\n" + two,
		two: two,
	} {
		if got := string(document(t, head+source).Without(key(1))); got != expand(head+want) {
			t.Errorf("from:\n%s\ngot:\n%s\nwant:\n%s", source, got, want)
		}
	}
}

func TestWith(t *testing.T) {
	p := Peer{PublicKey: key(1), Name: "mara", AllowedIPs: prefixes("10.0.0.2/32"), Keepalive: new(uint16(25))}
	for source, want := range map[string]string{
		"# the end": "# the end\n\n# Name = mara\n[Peer]\nPublicKey = $1\nAllowedIPs = 10.0.0.2/32\nPersistentKeepalive = 25\n",

		"# old\n[Peer]\n\tAllowedIPs = 10.1.0.0/16 # lan\n\tAllowedIPs = 10.2.0.0/16 # dmz\n\tPublicKey = $1\n\n# next\n": "" +
			"# old\n[Peer]\n# Name = mara\n\tAllowedIPs = 10.0.0.2/32 # lan\n\t# dmz\n\tPublicKey = $1\nPersistentKeepalive = 25\n\n# next\n",

		"# mara\n[Peer]\npublickey=$1\nallowedips=10.0.0.2/32\npersistentkeepalive=25\n": "" +
			"# mara\n[Peer]\npublickey=$1\nallowedips=10.0.0.2/32\npersistentkeepalive=25\n",
	} {
		for _, newline := range []string{"\n", "\r\n"} {
			saved := func(s string) string { return "\ufeff" + strings.ReplaceAll(expand(head+s), "\n", newline) }
			if got, err := document(t, saved(source)).With(p); string(got) != saved(want) {
				t.Errorf("got %v:\n%q\nwant:\n%q", err, got, saved(want))
			}
		}
	}
}

func TestWithTakesNothingFromAnotherPeer(t *testing.T) {
	d := document(t, head+"# mara\n[Peer]\nPublicKey = $1\nAllowedIPs = 10.0.0.2\n")
	for want, p := range map[string]Peer{
		"at wg0.conf:6":        {PublicKey: key(2), AllowedIPs: prefixes("10.0.0.2/32")},
		`already named "mara"`: {PublicKey: key(2), Name: "mara"},
	} {
		if _, err := d.With(p); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestEditsChangeOnePeerOnly(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		before := document(t, roughen(t, drawFile(t)))
		target := key(rapid.IntRange(1, 5).Draw(t, "target"))
		raw, wanted, stays := before.Without(target), Peer{PublicKey: target}, rapid.Bool().Draw(t, "set")
		if stays {
			given := Peer{
				PublicKey: target, Name: rapid.SampledFrom([]string{"", "Client x #", "Endpoint = a", "é"}).Draw(t, "name"),
				AllowedIPs: prefixes("192.0.2.0/24"), Endpoint: Endpoint{"2001:db8::1", 1},
			}
			old, _ := before.Peer(target)
			raw, _ = before.With(given)
			wanted = given.Over(old)
		}
		after := document(t, string(raw))
		for n := 1; n <= 5; n++ {
			want, wantListed := before.Peer(key(n))
			if key(n) == target {
				want, wantListed = wanted, stays
			}
			if got, listed := after.Peer(key(n)); !reflect.DeepEqual(got, want) || listed != wantListed {
				t.Fatalf("got  %+v\nwant %+v\nin:\n%q", got, want, raw)
			}
		}
		if got, want := strings.Count(after.source, "# section"), strings.Count(before.source, "# section"); got != want {
			t.Fatalf("%d of %d comments are left", got, want)
		}
	})
}

func TestSaveKeepsLinkModeAndOwner(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	dir := t.TempDir()
	target, link := filepath.Join(dir, "real"), filepath.Join(t.TempDir(), "wg0.conf")
	must(os.WriteFile(target, []byte(expand(head+"[Peer]\nPublicKey = $1\n")), 0o600))
	must(os.Chmod(target, 0o440))
	must(os.Symlink(target, link))
	must(os.WriteFile(filepath.Join(dir, ".real.weir-new"), []byte("left by a crash"), 0o600))
	_ = os.Chown(target, 12, 34) // where we may
	describe := func() [3]uint32 {
		var s syscall.Stat_t
		must(syscall.Lstat(target, &s))
		return [3]uint32{s.Mode, s.Uid, s.Gid}
	}
	want := describe()

	s, err := Open(link)
	must(err)
	_, err = s.Save(s.Without(key(1)))
	must(err)
	content, _ := os.ReadFile(target)
	entries, _ := os.ReadDir(dir)
	if got := describe(); got != want || string(content) != expand(head) || len(entries) != 1 {
		t.Errorf("got %v, want %v; files %v; content %q", got, want, entries, content)
	}

	must(os.Remove(target))
	must(os.WriteFile(target, []byte("an editor's"), 0o600))
	if err := s.Revert(); err == nil || !strings.Contains(err.Error(), "another program") {
		t.Errorf("writing over another program's change: %v", err)
	}
}
