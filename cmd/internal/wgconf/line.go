package wgconf

import (
	"iter"
	"strings"
	"unicode"
	"unicode/utf8"
)

// line is one line of a file.
type line struct {
	number     int
	start, end int    // offsets in the text; end is past the line ending
	text       string // without the line ending
	body       string // what precedes the first '#', trimmed
	comment    string // from the first '#' on
}

// lines splits source from offset on, at LF, CRLF and bare CR.
func lines(source string, offset int) iter.Seq[line] {
	return func(yield func(line) bool) {
		for number := 1; offset < len(source); number++ {
			stop := offset
			for stop < len(source) && source[stop] != '\n' && source[stop] != '\r' {
				stop++
			}
			l := line{number: number, start: offset, end: min(stop+1, len(source)), text: source[offset:stop]}
			if strings.HasPrefix(source[stop:], "\r\n") {
				l.end++
			}
			l.body = l.text
			if hash := strings.IndexByte(l.text, '#'); hash >= 0 {
				l.body, l.comment = l.text[:hash], l.text[hash:]
			}
			l.body = trim(l.body)
			if !yield(l) {
				return
			}
			offset = l.end
		}
	}
}

func (l *line) blank() bool { return l.body == "" && l.comment == "" }

// isSpace includes what pasting and concatenating leave behind unseen:
// no-break and zero-width spaces, byte-order marks, and DOS's end of file.
func isSpace(r rune) bool {
	return unicode.IsSpace(r) || r == '\ufeff' || r == '\u200b' || r == '\x1a'
}

func visibleASCII(c byte) bool { return ' ' < c && c < utf8.RuneSelf }

func trim(s string) string {
	if s = strings.TrimSpace(s); s == "" || visibleASCII(s[0]) && visibleASCII(s[len(s)-1]) {
		return s // much the faster way, and a big file has a million values
	}
	return strings.TrimFunc(s, isSpace)
}

// squeeze deletes all white space, as wg does.
func squeeze(s string) string {
	s = trim(s)
	for i := range len(s) {
		if !visibleASCII(s[i]) {
			return strings.Join(strings.FieldsFunc(s, isSpace), "")
		}
	}
	return s
}

type section uint8

const (
	noSection section = iota
	interfaceSection
	peerSection
)

var sectionNames = [...]string{interfaceSection: "[Interface]", peerSection: "[Peer]"}

func sectionOf(body string) section {
	body = squeeze(body)
	for _, s := range []section{peerSection, interfaceSection} {
		if strings.EqualFold(body, sectionNames[s]) {
			return s
		}
	}
	return noSection
}

// field is a key that a section may have.
type field uint8

const (
	publicKey field = iota
	allowedIPs
	presharedKey
	endpoint
	keepalive

	privateKey // the first of [Interface]
	listenPort
	fwMark
	address
	dns
	mtu
	table
	saveConfig
	preUp
	postUp
	preDown
	postDown

	unknownField
)

var fieldNames = [unknownField]string{
	"PublicKey", "AllowedIPs", "PresharedKey", "Endpoint", "PersistentKeepalive",
	"PrivateKey", "ListenPort", "FwMark", "Address", "DNS", "MTU", "Table", "SaveConfig",
	string(PreUp), string(PostUp), string(PreDown), string(PostDown),
}

func (f field) String() string { return fieldNames[f] }

func (f field) section() section {
	if f < privateKey {
		return peerSection
	}
	return interfaceSection
}

// repeats reports whether several lines of f add up.
func (f field) repeats() bool { return f == allowedIPs || f == address || f == dns || f >= preUp }

// splitField splits "Key = value".
func splitField(body string) (f field, key, value string) {
	key, value, ok := strings.Cut(body, "=")
	key = squeeze(key)
	for f, name := range &fieldNames {
		if ok && len(key) == len(name) && strings.EqualFold(key, name) {
			return field(f), key, trim(value)
		}
	}
	return unknownField, key, ""
}
