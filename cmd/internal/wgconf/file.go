// Package wgconf reads and edits wg-quick files. It accepts whatever wg-quick
// and wg accept, and what editors do to such files besides.
package wgconf

import (
	"errors"
	"net/netip"
	"path/filepath"
	"regexp"
	"strings"

	"weir/cmd/internal/text"
	"weir/internal/spec"
)

// MaxFileSize leaves room for spec.MaxPeers peers with comments.
const MaxFileSize = 256 << 20

// File is a wg-quick file. It holds no reference to the file's text.
type File struct {
	Path string
	Interface
	Changes   []spec.PeerChange // one for each [Peer], in order
	Peers     int               // distinct ones
	Names     map[spec.Key]string
	Hostnames []Hostname
	Warnings  text.Problems
}

// Interface is the [Interface] section.
type Interface struct {
	PrivateKey     spec.Key
	ListenPort     uint16
	ListenPortLine int
	FwMark         uint32
	Addresses      []netip.Prefix // with their host bits
	MTU            int            // 0: derive it from the routes
	Table          Table
	Hooks          []Hook
}

// Table says where routes go: a routing table's number, or a constant below.
type Table int64

// The tables that have no number.
const (
	TableAuto Table = 0
	TableOff  Table = -1
)

// Stage is a moment at which hooks run.
type Stage string

// The stages.
const (
	PreUp    Stage = "PreUp"
	PostUp   Stage = "PostUp"
	PreDown  Stage = "PreDown"
	PostDown Stage = "PostDown"
)

// Hook is a shell command, in which %i stands for the interface.
type Hook struct {
	Stage   Stage
	Command string
	Line    int
}

// Hostname is an endpoint that has to be looked up.
type Hostname struct {
	Endpoint
	PublicKey spec.Key
	Line      int
}

// At is the place of a line of the file.
func (f *File) At(line int) text.Place { return text.Place{File: f.Path, Line: line} }

// Change sets a tunnel up as the file says, but for the Hostnames.
func (f *File) Change() spec.TunnelChange {
	key, port, mark := f.PrivateKey, f.ListenPort, f.FwMark
	return spec.TunnelChange{PrivateKey: &key, ListenPort: &port, FwMark: &mark, ReplacePeers: true, Peers: f.Changes}
}

// Load reads the file at path.
func Load(path string) (*File, error) {
	raw, err := text.ReadFile(path, MaxFileSize)
	if err != nil {
		return nil, err
	}
	return Parse(path, raw)
}

// Parse reads a file's content. Its error is a text.Problems.
func Parse(path string, raw []byte) (*File, error) {
	doc, err := ParseDocument(path, raw)
	if err != nil {
		return nil, err
	}
	return doc.file, nil
}

var interfaceName = regexp.MustCompile(`^[a-zA-Z0-9_=+.-]{1,15}$`)

// InterfaceName is the name of the interface that the file at path describes.
func InterfaceName(path string) (string, error) {
	name, ok := strings.CutSuffix(filepath.Base(path), ".conf")
	if !ok || !interfaceName.MatchString(name) || name == "." || name == ".." {
		return "", errors.New("the file's name must be the interface's, of up to 15 letters, digits and _=+.-, followed by .conf")
	}
	return name, nil
}

// Resembles reports whether raw is meant as a wg-quick file: whether its first
// section is one of wg-quick's.
func Resembles(raw []byte) bool {
	source, _, _ := text.Decode(raw[:min(len(raw), 1<<20)&^1])
	for l := range lines(source, 0) {
		if strings.HasPrefix(l.body, "[") {
			return sectionOf(l.body) != noSection
		}
	}
	return false
}
