package wgconf

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

// Document is a file together with its text, for editing.
type Document struct {
	file     *File
	source   string
	encoding text.Encoding
	blocks   []block // one for each of file.Changes
	owners   map[netip.Prefix]owner
}

// block locates a [Peer] section in the text.
type block struct {
	line   int // of the header
	start  int // of the comment that names it, or else of the header
	header int
	end    int // past its last key, or past a comment that belongs with that
	label  label
}

// owner is the block that last listed a prefix.
type owner struct{ block, line int32 }

type parser struct {
	Document
	errs    text.Problems
	section section
	skip    bool // in a section that has been complained about

	interfaceLines, peerLines [unknownField]int // where each key was last set
	hostname                  Endpoint          // of the current peer
	comments                  commentRun
	latest                    map[spec.Key]int32 // each peer's last block
}

// commentRun is a run of lines that hold only comments.
type commentRun struct {
	best label
	// attached says that it follows a section's line with no gap.
	attached bool
}

// ParseDocument is Parse for a file that is to be edited.
func ParseDocument(path string, raw []byte) (*Document, error) {
	source, encoding, err := text.Decode(raw)
	if err != nil {
		return nil, text.Problems{{Place: text.Place{File: path}, Message: err.Error()}}
	}
	expect := min(strings.Count(source, "[Peer]"), spec.MaxPeers)
	p := parser{
		Document: Document{
			file:     &File{Path: path, Changes: make([]spec.PeerChange, 0, expect), Names: make(map[spec.Key]string, min(expect, strings.Count(source, "#")))},
			source:   source,
			encoding: encoding,
			blocks:   make([]block, 0, expect),
			owners:   make(map[netip.Prefix]owner, expect),
		},
		latest: make(map[spec.Key]int32, expect),
	}
	for l := range lines(source, 0) {
		if p.line(&l); len(p.blocks) > spec.MaxPeers {
			p.errs.Addf(p.file.At(l.number), "a node may have at most %d peers", spec.MaxPeers)
			return nil, p.errs
		}
	}
	p.line(&line{})
	p.closePeer()
	p.finish()
	if len(p.errs) > 0 {
		p.errs.Sort()
		return nil, p.errs
	}
	p.file.Warnings.Sort()
	return &p.Document, nil
}

func (p *parser) warnf(line int, format string, args ...any) {
	p.file.Warnings.Addf(p.file.At(line), format, args...)
}

func (p *parser) line(l *line) {
	switch {
	case l.blank():
		if p.comments.attached {
			p.adoptName()
		}
		p.comments = commentRun{}
	case l.body == "":
		if found := readLabel(l); found.rank >= p.comments.best.rank {
			p.comments.best = found
		}
	case l.body[0] == '[':
		p.header(l)
		p.comments = commentRun{attached: true}
	default:
		p.adoptName()
		p.comments = commentRun{attached: true}
		if p.section == peerSection {
			p.blocks[len(p.blocks)-1].end = l.end
		}
		if err := p.assignment(l); err != nil {
			p.errs.Addf(p.file.At(l.number), "%v", err)
		}
	}
}

// adoptName takes an explicit name from the comments inside a [Peer].
func (p *parser) adoptName() {
	if found := p.comments.best; found.rank == explicit && p.section == peerSection {
		b := &p.blocks[len(p.blocks)-1]
		b.label, b.end = found, max(b.end, found.end)
	}
}

func (p *parser) header(l *line) {
	p.closePeer()
	p.section = sectionOf(l.body)
	if p.skip = p.section == noSection; p.skip {
		p.errs.Addf(p.file.At(l.number), "unknown section %s; want [Interface] or [Peer]", text.Quote(l.body))
	}
	if p.section != peerSection {
		return
	}
	b := block{line: l.number, start: l.start, header: l.start, end: l.end, label: p.comments.best}
	if own := readLabel(l); own.rank != noName && b.label.rank < inline {
		b.label = label{name: own.name, rank: inline}
	} else if b.label.rank != noName {
		b.start = b.label.start
	}
	p.blocks = append(p.blocks, b)
	p.file.Changes = append(p.file.Changes, spec.PeerChange{ReplaceAllowedIPs: true})
	p.peerLines, p.hostname = [unknownField]int{}, Endpoint{}
}

func (p *parser) assignment(l *line) error {
	f, key, value := splitField(l.body)
	switch {
	case p.skip:
		return nil
	case l.body[0] == ';' || strings.HasPrefix(l.body, "//"):
		return errors.New("a comment starts with '#'")
	case !strings.Contains(l.body, "="):
		return errors.New("want Key = value")
	case f == unknownField:
		return fmt.Errorf("unknown key %s; the nearest known key is %q", text.Quote(key), text.Nearest(key, fieldNames[:]))
	case f.section() != p.section:
		return fmt.Errorf("%v belongs under %s", f, sectionNames[f.section()])
	}
	set, seen := p.setInterface, &p.interfaceLines
	if p.section == peerSection {
		set, seen = p.setPeer, &p.peerLines
	}
	if seen[f] != 0 && !f.repeats() {
		p.warnf(seen[f], "%v is overridden by line %d", f, l.number)
	}
	seen[f] = l.number
	if f >= preUp {
		// A '#' may be part of the command; where it starts a comment, bash knows.
		_, value, _ = strings.Cut(l.text, "=")
	}
	if err := set(f, value, l.number); err != nil {
		return fmt.Errorf("%v: %w", f, err)
	}
	return nil
}

func (p *parser) setInterface(f field, value string, line int) (err error) {
	i := &p.file.Interface
	switch f {
	case privateKey:
		i.PrivateKey, err = ParseKey(squeeze(value))
	case listenPort:
		i.ListenPort, err = parsePort(squeeze(value))
		i.ListenPortLine = line
	case fwMark:
		var mark uint64
		mark, err = parseOffOr(squeeze(value), 32)
		i.FwMark = uint32(mark)
	case address:
		return p.addAddresses(value, line)
	case mtu:
		if i.MTU = 0; value != "" {
			i.MTU, err = parseMTU(squeeze(value))
		}
	case table:
		if i.Table = TableAuto; value != "" {
			i.Table, err = parseTable(value)
		}
	case dns:
		if value != "" {
			p.warnf(line, "DNS is not applied; weir leaves the host's resolver alone")
		}
	case saveConfig:
		if strings.EqualFold(value, "true") {
			p.warnf(line, "SaveConfig is not applied; `weir peer add` and `weir peer remove` edit this file, and `wg set` does not")
		} else if !strings.EqualFold(value, "false") {
			err = fmt.Errorf("%s is neither true nor false", text.Quote(value))
		}
	default:
		if command := trim(value); command != "" && command[0] != '#' {
			i.Hooks = append(i.Hooks, Hook{Stage(f.String()), strings.Clone(command), line})
		}
	}
	return err
}

const maxAddresses = 1024

func (p *parser) addAddresses(value string, line int) error {
	i := &p.file.Interface
	for item := range strings.FieldsFuncSeq(value, func(r rune) bool { return r == ',' || isSpace(r) }) {
		a, err := ParsePrefix(item)
		switch {
		case err != nil:
			return err
		case len(i.Addresses) == maxAddresses:
			return fmt.Errorf("an interface may have at most %d", maxAddresses)
		case slices.Contains(i.Addresses, a):
			p.warnf(line, "Address %v is listed twice", a)
		default:
			i.Addresses = append(i.Addresses, a)
		}
	}
	return nil
}

func (p *parser) setPeer(f field, value string, line int) (err error) {
	c := &p.file.Changes[len(p.blocks)-1]
	if f == allowedIPs {
		return p.addAllowedIPs(c, value, line)
	}
	switch value = squeeze(value); f {
	case publicKey:
		c.PublicKey, err = ParseKey(value)
	case presharedKey:
		c.PresharedKey = new(spec.Key)
		*c.PresharedKey, err = ParseKey(value)
	case keepalive:
		var seconds uint64
		seconds, err = parseOffOr(value, 16)
		c.Keepalive = new(uint16(seconds))
	default:
		var numeric bool
		p.hostname, err = ParseEndpoint(value)
		if c.Endpoint, numeric = p.hostname.Numeric(); numeric {
			p.hostname = Endpoint{}
		}
	}
	return err
}

func (p *parser) addAllowedIPs(c *spec.PeerChange, value string, line int) error {
	if value == "" {
		p.warnf(line, "AllowedIPs is empty")
	}
	for item := range strings.SplitSeq(value, ",") {
		if item = squeeze(item); item == "" {
			continue
		}
		remove := item[0] == '-'
		if remove || item[0] == '+' {
			item, c.ReplaceAllowedIPs = item[1:], false
		}
		prefix, err := ParsePrefix(item)
		if err != nil {
			return err
		}
		if masked := prefix.Masked(); masked != prefix {
			p.warnf(line, "AllowedIPs %v has host bits set; it stands for %v", prefix, masked)
			prefix = masked
		}
		c.AllowedIPs = append(c.AllowedIPs, spec.AllowedIP{Prefix: prefix, Remove: remove})
		this := owner{int32(len(p.blocks) - 1), int32(line)}
		earlier, listed := p.owners[prefix]
		switch {
		case !remove:
			if listed && earlier.block != this.block {
				p.warnf(int(earlier.line), "AllowedIPs %v is taken over by line %d", prefix, line)
			}
			p.owners[prefix] = this
		case listed && earlier.block == this.block:
			delete(p.owners, prefix)
		}
	}
	return nil
}

func (p *parser) closePeer() {
	if p.section != peerSection {
		return
	}
	f, index := p.file, len(p.blocks)-1
	b, c := &p.blocks[index], &f.Changes[index]
	if p.peerLines[publicKey] == 0 {
		p.errs.Addf(f.At(b.line), "this [Peer] has no PublicKey")
		return
	}
	if earlier, repeated := p.latest[c.PublicKey]; repeated {
		p.warnf(p.blocks[earlier].line, "the [Peer] on line %d has the same PublicKey and overrides this one", b.line)
		if p.peerLines[endpoint] != 0 {
			f.Hostnames = slices.DeleteFunc(f.Hostnames, func(h Hostname) bool { return h.PublicKey == c.PublicKey })
		}
	}
	p.latest[c.PublicKey] = int32(index)
	if b.label.name != "" {
		f.Names[c.PublicKey] = strings.Clone(b.label.name)
	}
	if host := p.hostname; host.Host != "" {
		host.Host = strings.Clone(host.Host)
		f.Hostnames = append(f.Hostnames, Hostname{host, c.PublicKey, p.peerLines[endpoint]})
	}
}

// finish makes the checks that need the whole file.
func (p *parser) finish() {
	f := p.file
	f.Peers = len(p.latest)
	switch {
	case p.interfaceLines == [unknownField]int{} && len(p.errs) == 0:
		p.errs.Addf(f.At(0), "nothing is set under [Interface]")
	case f.PrivateKey == spec.Key{}:
		p.warnf(0, "there is no PrivateKey; no peer can connect until `wg set` gives one")
	default:
		if own, listed := p.latest[f.PublicKey()]; listed {
			f.Peers--
			p.warnf(p.blocks[own].line, "this [Peer] has the interface's own public key and is ignored")
		}
	}
	const minIPv6MTU = 1280
	if f.MTU != 0 && f.MTU < minIPv6MTU && slices.ContainsFunc(f.Addresses, func(a netip.Prefix) bool { return a.Addr().Is6() }) {
		p.errs.Addf(f.At(p.interfaceLines[mtu]), "MTU: an IPv6 Address needs at least %d", minIPv6MTU)
	}
}
