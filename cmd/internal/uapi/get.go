package uapi

import (
	"encoding/hex"
	"io"
	"strconv"

	"weir/internal/spec"
	"weir/internal/stats"
)

// reply is some lines of the answer to get.
type reply []byte

func (r *reply) name(s string) []byte { return append(append(*r, s...), '=') }

func (r *reply) key(name string, k spec.Key) { *r = append(hex.AppendEncode(r.name(name), k[:]), '\n') }

func (r *reply) number(name string, n uint64) {
	*r = append(strconv.AppendUint(r.name(name), n, 10), '\n')
}

// writeState streams the device, a peer at a time.
func writeState(w io.Writer, d Device) error {
	var r reply
	t := d.State()
	if t.PrivateKey != (spec.Key{}) {
		r.key("private_key", t.PrivateKey)
	}
	if t.ListenPort != 0 {
		r.number("listen_port", uint64(t.ListenPort))
	}
	if t.FwMark != 0 {
		r.number("fwmark", uint64(t.FwMark))
	}
	for p := range d.Peers() {
		r.peer(&p)
		if _, err := w.Write(r); err != nil {
			return err
		}
		r = r[:0]
	}
	_, err := w.Write(r)
	return err
}

func (r *reply) peer(p *stats.Peer) {
	r.key("public_key", p.PublicKey)
	r.key("preshared_key", p.PresharedKey)
	r.number("protocol_version", 1)
	if p.Endpoint.IsValid() {
		*r = append(p.Endpoint.AppendTo(r.name("endpoint")), '\n')
	}
	var seconds, nanoseconds uint64
	if !p.LastHandshake.IsZero() {
		// wgctrl takes zero nanoseconds for no handshake.
		seconds, nanoseconds = uint64(p.LastHandshake.Unix()), uint64(max(p.LastHandshake.Nanosecond(), 1))
	}
	r.number("last_handshake_time_sec", seconds)
	r.number("last_handshake_time_nsec", nanoseconds)
	r.number("tx_bytes", p.Tx.Bytes)
	r.number("rx_bytes", p.Rx.Bytes)
	r.number("persistent_keepalive_interval", uint64(p.Keepalive))
	for _, prefix := range p.AllowedIPs {
		*r = append(prefix.AppendTo(r.name("allowed_ip")), '\n')
	}
}
