package probe

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"
	"pgregory.net/rapid"

	"weir/internal/spec"
)

func init() { _ = flag.Set("rapid.seed", "1") }

var id = []byte("0123456789abcdef")

func isStray(err error) bool {
	_, stray := errors.AsType[strayError](err)
	return stray
}

func TestDNSAgainstAnotherImplementation(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		name := rapid.StringMatching(`([a-z0-9_]{1,63}\.){0,3}`).Draw(t, "name")
		rcode := rapid.IntRange(0, 15).Draw(t, "rcode")
		x := dnsExchange(name, dns.TypeTXT, id[:2])
		var query, answer dns.Msg
		if err := query.Unpack(x.request); err != nil || query.Question[0] != (dns.Question{Name: dns.Fqdn(name), Qtype: dns.TypeTXT, Qclass: dns.ClassINET}) {
			t.Fatalf("the query is %v, %v", query, err)
		}
		judge := func() error {
			reply, _ := answer.Pack()
			return x.judge(reply)
		}
		answer.SetRcode(&query, rcode).Question[0].Name = strings.ToUpper(dns.Fqdn(name))
		healthy := rcode == dns.RcodeSuccess || name == "" && rcode != dns.RcodeServerFailure
		if err := judge(); isStray(err) || (err == nil) != healthy {
			t.Fatalf("got %v", err)
		}
		if answer.Question[0].Name = "x-." + name; !isStray(judge()) {
			t.Fatal("the answer to another question counts")
		}
		if answer.Question = nil; isStray(judge()) != (rcode == dns.RcodeSuccess) {
			t.Fatalf("a bare header gives %v", judge())
		}
		if answer.SetRcode(&query, rcode).Id++; !isStray(judge()) {
			t.Fatal("another ID counts")
		}
	})
}

var (
	stunSuccess = slices.Concat([]byte{1, 1, 0, 0, 0x21, 0x12, 0xa4, 0x42}, id[:12])
	stunFailure = slices.Concat([]byte{1, 0x11, 0, 16, 0x21, 0x12, 0xa4, 0x42}, id[:12], []byte{0x80, 0x22, 0, 1, 'x', 0, 0, 0, 0, 9, 0, 4, 0, 0, 4, 1})
	negotiation = slices.Concat([]byte{0x80, 0, 0, 0, 0, 8}, id[8:], []byte{8}, id[:8], []byte{0, 0, 0, 1})
)

func TestOnlyWholeRepliesCount(t *testing.T) {
	for name, c := range map[string]struct {
		exchange
		good []byte
	}{
		"stun": {stunExchange(id[:12]), stunSuccess},
		"quic": {quicExchange(id), negotiation},
		"dns":  {dnsExchange("", 2, id[:2]), []byte("01\x81\x80\x00\x01\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\x01")},
		"udp":  {textExchange("ping", "pong"), []byte("a pong")},
	} {
		if err := c.judge(c.good); err != nil || !isStray(c.judge(c.request)) {
			t.Errorf("%s: the reply gives %v, and an echo %v", name, err, c.judge(c.request))
		}
		for n := range c.good {
			if !isStray(c.judge(c.good[:n])) {
				t.Errorf("%s: the first %d bytes of the reply count", name, n)
			}
		}
	}
	if err := stunExchange(id[:12]).judge(stunFailure); fmt.Sprint(err) != "STUN error 401" {
		t.Errorf("got %v", err)
	}
}

func TestHTTPStatus(t *testing.T) {
	for _, c := range []struct {
		reply  string
		status int
		want   string
	}{
		{"HTTP/1.1 204 No Content\r\n", 0, "<nil>"},
		{"HTTP/1.0 302\n", 0, "<nil>"},
		{"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\nHTTP/1.1 503 No\r\n", 0, "HTTP status 503"},
		{"HTTP/1.1 200 OK\r\n", 401, "HTTP status 200"},
		{"HTTP/1.1 401 No\r\n", 401, "<nil>"},
		{"SSH-2.0\x1b\r\n", 0, `the reply "SSH-2.0\x1b" is not HTTP`},
		{"HTTP/1.1 000 \r\n", 0, `the reply "HTTP/1.1 000 " is not HTTP`},
		{"", 0, "the connection ended without an HTTP response"},
	} {
		if got := fmt.Sprint(judgeHTTP(strings.NewReader(c.reply), c.status)); got != c.want {
			t.Errorf("%q: got %s, want %s", c.reply, got, c.want)
		}
	}
}

// No reply makes a judge panic, or puts much or anything unprintable in an error.
func FuzzReplies(f *testing.F) {
	for _, seed := range [][]byte{stunSuccess, stunFailure, negotiation, []byte("01\x81\x85\x00\x00\x00\x00\x00\x00\x00\x00"), []byte("HTTP/1.1 100 \r\n\r\nHTTP/1.1 200 \r\n")} {
		f.Add(seed)
	}
	handshake, err := wireGuardExchange(&spec.Probe{PrivateKey: spec.Key{1: 1}, PublicKey: spec.Key{9}})
	if err != nil {
		f.Fatal(err)
	}
	f.Add(slices.Concat([]byte{3, 0, 0, 0}, handshake.request[4:64]))
	f.Fuzz(func(t *testing.T, reply []byte) {
		errs := []error{judgeHTTP(bytes.NewReader(reply), 0), stunError(reply)}
		for _, x := range []exchange{dnsExchange("a.example", 1, id[:2]), stunExchange(id[:12]), quicExchange(id), textExchange("a", "b")} {
			errs = append(errs, x.judge(reply))
		}
		for _, err := range errs {
			if text := fmt.Sprint(err); len(text) > 400 || strings.ContainsFunc(text, func(r rune) bool { return r < ' ' }) {
				t.Errorf("got %q", text)
			}
		}
		if handshake.judge(reply) == nil {
			t.Error("a made-up reply completes the handshake")
		}
	})
}
