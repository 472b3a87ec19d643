package wgconf

import (
	"encoding/binary"
	"flag"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"
	"unicode"

	"pgregory.net/rapid"

	"weir/internal/spec"
)

func init() { _ = flag.Set("rapid.seed", "1") }

func key(n int) (k spec.Key) {
	binary.BigEndian.PutUint32(k[1:], uint32(n))
	k[0] = 8
	return k
}

// expand replaces $0 to $9 with keys.
func expand(s string) string {
	for n := range 10 {
		s = strings.ReplaceAll(s, fmt.Sprint("$", n), FormatKey(key(n)))
	}
	return s
}

const head = "[Interface]\nPrivateKey = $0\n"

func document(t rapid.TB, source string) *Document {
	t.Helper()
	d, err := ParseDocument("wg0.conf", []byte(expand(source)))
	if err != nil {
		t.Fatalf("%v\nin:\n%s", err, source)
	}
	return d
}

func prefixes(list ...string) (all []netip.Prefix) {
	for _, s := range list {
		all = append(all, netip.MustParsePrefix(s))
	}
	return all
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	type summary struct {
		Peers, Port, Addresses, Hooks, MTU int
		Table                              Table
		Names                              []string
		Hosts                              string
		Warned                             []int
	}
	for name, want := range map[string]summary{
		"angristan":   {Peers: 2, Port: 58213, Addresses: 2, Hooks: 8, Names: []string{"build-box", "mara"}},
		"easy-client": {Peers: 1, Addresses: 2, MTU: 1420, Hosts: "vpn.example.com:51820", Warned: []int{5}},
		"easy-server": {Peers: 2, Port: 51820, Addresses: 1, Hooks: 2, Names: []string{"Zoë's phone", "till #2 [front desk]"}},
		"handedit":    {Peers: 2, Port: 51821, Addresses: 2, Hooks: 1, Table: TableOff, Names: []string{"branch A"}, Warned: []int{6, 16, 16}},
		"notepad-bom": {Peers: 1, Addresses: 1},
	} {
		f, err := Load("testdata/" + name + ".conf")
		if err != nil {
			t.Fatal(err)
		}
		got := summary{f.Peers, int(f.ListenPort), len(f.Addresses), len(f.Hooks), f.MTU, f.Table, slices.Sorted(maps.Values(f.Names)), "", nil}
		for _, h := range f.Hostnames {
			got.Hosts += h.String()
		}
		for _, w := range f.Warnings {
			got.Warned = append(got.Warned, w.Line)
		}
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s:\ngot  %+v\nwant %+v", name, got, want)
		}
	}
}

func TestValues(t *testing.T) {
	d := document(t, head+`listen port = 51 820
FwMark = 010
Table = main
Address = 10.0.0.1/24 fd00::1,
PostUp = echo "a # b" %i
[Peer]
PublicKey = $1
Endpoint = 2001:db8::1:7
PersistentKeepalive = 25
AllowedIPs = 10.0.0.2, 10.1.0.0/16,
[Peer]
PublicKey = $2
AllowedIPs = 10.1.0.0/16
Endpoint = old.example:1
[Peer]
PublicKey = $2
AllowedIPs = +10.2.0.0/16
Endpoint = 192.0.2.1:1
`)
	want := Interface{
		PrivateKey: key(0), ListenPort: 51820, ListenPortLine: 3, FwMark: 10, Table: 254,
		Addresses: prefixes("10.0.0.1/24", "fd00::1/128"), Hooks: []Hook{{PostUp, `echo "a # b" %i`, 7}},
	}
	if !reflect.DeepEqual(d.file.Interface, want) {
		t.Errorf("got  %+v\nwant %+v", d.file.Interface, want)
	}
	for _, want := range []Peer{
		{PublicKey: key(1), Endpoint: Endpoint{"2001:db8::1", 7}, Keepalive: new(uint16(25)), AllowedIPs: prefixes("10.0.0.2/32")},
		{PublicKey: key(2), Endpoint: Endpoint{"192.0.2.1", 1}, AllowedIPs: prefixes("10.1.0.0/16", "10.2.0.0/16")},
	} {
		if got, _ := d.Peer(want.PublicKey); !reflect.DeepEqual(got, want) {
			t.Errorf("got  %+v\nwant %+v", got, want)
		}
	}
}

func TestErrorsNameTheLineAndNoSecret(t *testing.T) {
	const peer = head + "[Peer]\nPublicKey = $1\n"
	for source, want := range map[string]string{
		"":                                       "wg0.conf: nothing is set under [Interface]",
		"PrivateKey = $0":                        ":1: PrivateKey belongs under [Interface]",
		"[Interface]\nPrivateKey = x$0":          ":2: PrivateKey: a key is 44 characters",
		"[Interface]\n$0":                        `:2: unknown key "(hidden)"`,
		"[Interface] PrivateKey = $0":            ":1: unknown section",
		"[Interface]\nMTU = 1420 PrivateKey=$0":  ":2: MTU:",
		head + "; note":                          ":3: a comment starts with '#'",
		head + "Adress = 10.0.0.1":               `the nearest known key is "Address"`,
		head + "ListenPort = 70000":              ":3: ListenPort:",
		head + "ListenPort =":                    ":3: ListenPort:",
		head + "Table = nowhere":                 ":3: Table:",
		head + "SaveConfig = yes":                ":3: SaveConfig:",
		head + "MTU = 1000\nAddress = fd00::1":   ":3: MTU: an IPv6 Address needs at least 1280",
		head + "[Peer]\nAllowedIPs = 10.0.0.2":   ":3: this [Peer] has no PublicKey",
		peer + "Address = 10.0.0.2":              ":5: Address belongs under [Interface]",
		peer + "PresharedKey =":                  ":5: PresharedKey:",
		peer + "AllowedIPs = 10.0.0.2/33":        ":5: AllowedIPs:",
		peer + "AllowedIPs = 10.0.0.02":          ":5: AllowedIPs:",
		peer + "AllowedIPs = 10.0.0.2 10.0.0.3":  ":5: AllowedIPs:",
		peer + "Endpoint = vpn.example.com":      ":5: Endpoint:",
		peer + "Endpoint = 192.0.2.300:1":        ":5: Endpoint:",
		peer + "PersistentKeepalive = 25s":       ":5: PersistentKeepalive:",
		peer + "PersistentKeepalive = 65536\r\n": ":5: PersistentKeepalive:",
	} {
		_, err := Parse("wg0.conf", []byte(expand(source)))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), FormatKey(key(0))[:20]) {
			t.Errorf("got %v\nwant %q, for:\n%s", err, want, source)
		}
	}
}

func TestNames(t *testing.T) {
	const block = "[Peer]\nPublicKey = $1\n"
	for source, want := range map[string]string{
		"# mara\n" + block:                         "mara",
		"# mara\n\n" + block:                       "",
		"# BEGIN_PEER mara\n" + block:              "mara",
		"### begin mara ###\n" + block:             "mara",
		"### Client mara\n# since May\n" + block:   "mara",
		"# staff\n[Peer] # mara\nPublicKey = $1":   "mara",
		"[Peer]\n# Name = mara\nPublicKey = $1":    "mara",
		block + "#friendly_name=mara":              "mara",
		block + "# Name = b\n[Peer]\nPublicKey=$2": "",
		"#PresharedKey = $3\n" + block:             "",
		"# $3\n" + block:                           "",
		"# END_PEER other\n" + block:               "",
		"# ------\n" + block:                       "",
	} {
		if got := document(t, head+source).Names()[key(1)]; got != want {
			t.Errorf("got %q, want %q, for:\n%s", got, want, source)
		}
	}
}

// drawFile draws a tidy file.
func drawFile(t *rapid.T) string {
	source := head
	for i, n := range rapid.SliceOfN(rapid.IntRange(1, 5), 0, 6).Draw(t, "peers") {
		source += rapid.SampledFrom([]string{"", "\n", "\n# section\n\n", fmt.Sprintf("# p%d\n", i), fmt.Sprintf("\n# note\n# Name = p%d\n", i)}).Draw(t, "above")
		source += fmt.Sprintf("[Peer]\nPublicKey = $%d\n", n)
		for _, l := range []string{"PresharedKey = $9", fmt.Sprintf("AllowedIPs = 10.%d.0.0/16, fd00::%[1]d # lan", i), "Endpoint = a.example:1", "PersistentKeepalive = 5"} {
			if rapid.Bool().Draw(t, l) {
				source += l + "\n"
			}
		}
	}
	return source
}

// roughen makes the changes that do not alter a file's meaning.
func roughen(t *rapid.T, tidy string) string {
	space := rapid.SampledFrom([]string{"", " ", "\t", "\u00a0"})
	newline := rapid.SampledFrom([]string{"\n", "\r\n", "\r"}).Draw(t, "newline")
	var out []string
	for l := range strings.SplitSeq(tidy, "\n") {
		if name, value, assigns := strings.Cut(l, " = "); assigns && l[0] != '#' {
			l = strings.Map(rapid.SampledFrom([]func(rune) rune{unicode.ToLower, unicode.ToUpper}).Draw(t, "case"), name)
			l += space.Draw(t, "space") + "=" + space.Draw(t, "space") + value
		}
		out = append(out, space.Draw(t, "indent")+l)
	}
	if rapid.Bool().Draw(t, "no final newline") {
		out = out[:len(out)-1]
	}
	return rapid.SampledFrom([]string{"", "\ufeff"}).Draw(t, "mark") + strings.Join(out, newline)
}

func TestSpellingsAgree(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		tidy := drawFile(t)
		if got, want := document(t, roughen(t, tidy)).file, document(t, tidy).file; !reflect.DeepEqual(got, want) {
			t.Fatalf("got  %+v\nwant %+v", got, want)
		}
	})
}

func BenchmarkParse100000Peers(b *testing.B) {
	raw := []byte(expand(head))
	for n := range 100_000 {
		raw = fmt.Appendf(raw, "\n# peer-%d\n[Peer]\nPublicKey = %s\nPresharedKey = %[2]s\nAllowedIPs = 10.%d.%d.%d/32\n", n, FormatKey(key(n+1)), n>>16, n>>8&255, n&255)
	}
	b.ReportAllocs()
	for b.Loop() {
		if f, err := Parse("wg0.conf", raw); err != nil || f.Peers != 100_000 {
			b.Fatal(err)
		}
	}
}

// FuzzParse also checks that every file that parses can be edited.
func FuzzParse(f *testing.F) {
	paths, _ := filepath.Glob("testdata/*.conf")
	for _, path := range paths {
		raw, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(raw)
	}
	f.Fuzz(func(t *testing.T, raw []byte) {
		d, err := ParseDocument("wg0.conf", raw)
		if err != nil || len(d.blocks) == 0 {
			return
		}
		first := d.file.Changes[0].PublicKey
		if after, err := ParseDocument("wg0.conf", d.Without(first)); err != nil {
			t.Fatal(err)
		} else if want := len(d.blocks) - len(d.blocksOf(first)); len(after.blocks) != want || len(after.blocksOf(first)) > 0 {
			t.Fatalf("%d blocks are left, want %d", len(after.blocks), want)
		}
		if edited, err := d.With(Peer{PublicKey: first, Name: "n", Keepalive: new(uint16(7))}); err == nil {
			after, err := ParseDocument("wg0.conf", edited)
			if err != nil {
				t.Fatal(err)
			}
			if p, _ := after.Peer(first); p.Name != "n" || *p.Keepalive != 7 {
				t.Fatalf("got %+v", p)
			}
		}
	})
}
