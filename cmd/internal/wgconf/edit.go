package wgconf

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"weir/internal/spec"
)

// Peer is what a file says, or is to say, about a peer. Zero fields say nothing.
type Peer struct {
	PublicKey    spec.Key
	Name         string
	AllowedIPs   []netip.Prefix // masked
	PresharedKey *spec.Key
	Endpoint     Endpoint
	Keepalive    *uint16
}

// Over returns p with its gaps filled from base.
func (p Peer) Over(base Peer) Peer {
	if p.Name == "" {
		p.Name = base.Name
	}
	if len(p.AllowedIPs) == 0 {
		p.AllowedIPs = base.AllowedIPs
	}
	if p.PresharedKey == nil {
		p.PresharedKey = base.PresharedKey
	}
	if p.Endpoint.Host == "" {
		p.Endpoint = base.Endpoint
	}
	if p.Keepalive == nil {
		p.Keepalive = base.Keepalive
	}
	return p
}

// Names maps the peers that have a name to it.
func (d *Document) Names() map[spec.Key]string { return d.file.Names }

// blocksOf returns the indexes of the blocks with a public key.
func (d *Document) blocksOf(key spec.Key) (indexes []int) {
	for i := range d.file.Changes {
		if d.file.Changes[i].PublicKey == key {
			indexes = append(indexes, i)
		}
	}
	return indexes
}

// Peer returns what a peer's blocks amount to, without the prefixes that
// later peers take over.
func (d *Document) Peer(key spec.Key) (p Peer, listed bool) {
	p = Peer{PublicKey: key, Name: d.file.Names[key]}
	for _, i := range d.blocksOf(key) {
		c := &d.file.Changes[i]
		next := Peer{PublicKey: key, PresharedKey: c.PresharedKey, Keepalive: c.Keepalive}
		if c.Endpoint.IsValid() {
			next.Endpoint = Endpoint{c.Endpoint.Addr().String(), c.Endpoint.Port()}
		}
		if p, listed = next.Over(p), true; c.ReplaceAllowedIPs {
			p.AllowedIPs = nil
		}
		for _, a := range c.AllowedIPs {
			if a.Remove {
				p.AllowedIPs = slices.DeleteFunc(p.AllowedIPs, func(q netip.Prefix) bool { return q == a.Prefix })
			} else if o, ok := d.owners[a.Prefix]; ok && d.file.Changes[o.block].PublicKey == key {
				p.AllowedIPs = append(p.AllowedIPs, a.Prefix)
			}
		}
	}
	if i := slices.IndexFunc(d.file.Hostnames, func(h Hostname) bool { return h.PublicKey == key }); i >= 0 {
		p.Endpoint = d.file.Hostnames[i].Endpoint
	}
	return p, listed
}

// Without returns the file with every block of a peer removed, along with the
// comments that name it or lie among its keys.
func (d *Document) Without(key spec.Key) []byte {
	var out strings.Builder
	out.Grow(len(d.source))
	kept := 0
	for _, i := range d.blocksOf(key) {
		b := d.blocks[i]
		out.WriteString(d.source[kept:max(kept, b.start)])
		kept = b.end
		if name, ok := endMarker(d.lineAt(kept).text); ok && name == b.label.name {
			kept = d.lineAt(kept).end
		}
		before, after := lastLine(out.String()), d.lineAt(kept)
		switch {
		case before.end > 0 && before.blank() && after.start == len(d.source):
			return d.encoding.Encode(out.String()[:before.start])
		case before.blank() && after.blank():
			kept = after.end
		case before.body == "" && !before.blank() && !after.blank():
			out.WriteString(d.newline()) // or the comment above would name the next peer
		}
	}
	out.WriteString(d.source[kept:])
	return d.encoding.Encode(out.String())
}

func (d *Document) lineAt(offset int) line {
	for l := range lines(d.source, offset) {
		return l
	}
	return line{start: offset, end: offset}
}

func lastLine(s string) line {
	body := strings.TrimSuffix(strings.TrimSuffix(s, "\n"), "\r")
	for l := range lines(s, strings.LastIndexAny(body, "\r\n")+1) {
		return l
	}
	return line{}
}

// newline is the ending of the first line.
func (d *Document) newline() string {
	if first := d.lineAt(0); first.end > len(first.text) {
		return d.source[len(first.text):first.end]
	}
	return "\n"
}

// setting is a line that an edit wants.
type setting struct {
	field field
	value string
}

func (s setting) String() string { return s.field.String() + " = " + s.value }

func (p *Peer) settings() (all []setting) {
	if p.PresharedKey != nil {
		all = append(all, setting{presharedKey, strictBase64.EncodeToString(p.PresharedKey[:])})
	}
	if len(p.AllowedIPs) > 0 {
		words := make([]string, len(p.AllowedIPs))
		for i, prefix := range p.AllowedIPs {
			words[i] = prefix.String()
		}
		all = append(all, setting{allowedIPs, strings.Join(words, ", ")})
	}
	if p.Endpoint.Host != "" {
		all = append(all, setting{endpoint, p.Endpoint.String()})
	}
	if p.Keepalive != nil {
		all = append(all, setting{keepalive, strconv.Itoa(int(*p.Keepalive))})
	}
	return all
}

func nameLine(name string) string { return "# Name = " + name }

// With returns the file with p added, or with the fields that p has set in
// its last block. It refuses to take a prefix or a name from another peer.
func (d *Document) With(p Peer) ([]byte, error) {
	for _, prefix := range p.AllowedIPs {
		if o, ok := d.owners[prefix]; ok && d.file.Changes[o.block].PublicKey != p.PublicKey {
			return nil, fmt.Errorf("%v belongs to peer %s at %v", prefix, FormatKey(d.file.Changes[o.block].PublicKey), d.file.At(int(o.line)))
		}
	}
	if p.Name == d.file.Names[p.PublicKey] {
		p.Name = ""
	}
	for key, name := range d.file.Names {
		if name == p.Name {
			return nil, fmt.Errorf("peer %s is already named %q", FormatKey(key), name)
		}
	}
	if own := d.blocksOf(p.PublicKey); len(own) > 0 {
		return d.encoding.Encode(d.updated(d.blocks[own[len(own)-1]], p)), nil
	}
	return d.encoding.Encode(d.appended(p)), nil
}

// ended returns s with a line ending at its end.
func (d *Document) ended(s string) string {
	if s == "" || strings.HasSuffix(s, "\n") || strings.HasSuffix(s, "\r") {
		return s
	}
	return s + d.newline()
}

func (d *Document) appended(p Peer) string {
	source := d.ended(d.source)
	var added []string
	if last := lastLine(source); !last.blank() {
		added = append(added, "")
	}
	if p.Name != "" {
		added = append(added, nameLine(p.Name))
	}
	added = append(added, sectionNames[peerSection], setting{publicKey, strictBase64.EncodeToString(p.PublicKey[:])}.String())
	for _, s := range p.settings() {
		added = append(added, s.String())
	}
	return source + strings.Join(added, d.newline()) + d.newline()
}

func (d *Document) updated(b block, p Peer) string {
	wanted := p.settings()
	done := map[field]bool{}
	var out string
	for l := range lines(d.source[:b.end], b.start) {
		ending := d.source[l.start+len(l.text) : l.end]
		indent := l.text[:len(l.text)-len(strings.TrimLeft(l.text, " \t"))]
		f, _, old := splitField(l.body)
		i := slices.IndexFunc(wanted, func(s setting) bool { return s.field == f })
		switch {
		case p.Name != "" && b.label.rank == explicit && l.start == b.label.start:
			out += indent + nameLine(p.Name) + ending
		case p.Name != "" && b.label.rank != explicit && l.start == b.header:
			out += d.ended(l.text+ending) + nameLine(p.Name) + d.newline()
		case i < 0, !done[f] && squeeze(old) == squeeze(wanted[i].value):
			out += l.text + ending
		case !done[f]:
			out += indent + strings.TrimSpace(wanted[i].String()+" "+l.comment) + ending
		case l.comment != "":
			out += indent + l.comment + ending
		}
		done[f] = true
	}
	for _, s := range wanted {
		if !done[s.field] {
			out = d.ended(out) + s.String() + d.newline()
		}
	}
	return d.source[:b.start] + out + d.source[b.end:]
}
