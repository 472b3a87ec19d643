package wgconf

import (
	"errors"
	"strings"
	"unicode"

	"weir/cmd/internal/text"
)

const maxNameLength = 128

// rank orders the comments that could name a peer.
type rank uint8

const (
	noName   rank = iota
	plain         // "# mara"
	marked        // "### Client mara", "# BEGIN_PEER mara"
	inline        // "[Peer] # mara"
	explicit      // "# Name = mara"
)

// label is a comment read as a peer's name.
type label struct {
	name       string
	rank       rank
	start, end int // of its line
}

func cutPrefixFold(s string, prefixes ...string) (string, bool) {
	for _, p := range prefixes {
		if len(s) >= len(p) && strings.EqualFold(s[:len(p)], p) {
			return trim(s[len(p):]), true
		}
	}
	return s, false
}

// endMarker returns the name in "# END_PEER name" or "### end name ###".
func endMarker(comment string) (string, bool) {
	return cutPrefixFold(trim(strings.Trim(trim(comment), "#")), "END_PEER ", "end ")
}

func readLabel(l *line) label {
	s := trim(strings.TrimLeft(l.comment, "#"))
	found := func(name string, r rank) label {
		if name == "" || len(name) > maxNameLength {
			return label{}
		}
		return label{name, r, l.start, l.end}
	}
	if rest, ok := cutPrefixFold(s, "name", "friendly_name"); ok {
		if name, ok := cutPrefixFold(rest, "=", ":"); ok {
			return found(name, explicit)
		}
	}
	_, ends := endMarker(s)
	if f, _, _ := splitField(s); ends || f != unknownField || strings.HasPrefix(s, "[") && sectionOf(s) != noSection {
		return label{} // a line that was commented out, which may hold a secret
	}
	s = strings.TrimFunc(s, func(r rune) bool { return isSpace(r) || strings.ContainsRune("#-=*", r) })
	if len(s) >= 43 && !strings.ContainsFunc(s, unicode.IsSpace) {
		return label{} // a bare key
	}
	if name, ok := cutPrefixFold(s, "Client:", "Client ", "BEGIN_PEER ", "begin "); ok {
		// wg-easy appends an identifier in parentheses.
		if open := strings.LastIndex(name, " ("); open > 0 && len(name)-open == len(" ()")+36 {
			name = name[:open]
		}
		return found(name, marked)
	}
	return found(s, plain)
}

// CheckName reports whether a comment can hold name exactly.
func CheckName(name string) error {
	if len(name) > maxNameLength || trim(name) != name || text.Escape(name) != name {
		return errors.New("a peer's name is up to 128 bytes of printable text, with no space at either end")
	}
	return nil
}
