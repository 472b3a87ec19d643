package config

import (
	"bytes"
	"errors"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"
	"github.com/pelletier/go-toml/v2/unstable"

	"weir/cmd/internal/text"
)

// value is a TOML value that knows where it was written. go-toml's decoder
// forgets that, and errors found after decoding need it.
type value struct {
	key    string // that it, or the list it is in, was given under
	at     text.Place
	kind   unstable.Kind // every sort of table is a Table
	text   string        // of a scalar
	items  []*value
	fields map[string]*value
}

func newTable(key string, at text.Place) *value {
	return &value{key: key, at: at, kind: unstable.Table, fields: map[string]*value{}}
}

// descend returns the table that key names in v, which for a list of tables
// is the latest one.
func (v *value) descend(key string, at text.Place) *value {
	child := v.fields[key]
	if child == nil {
		child = newTable(key, at)
		v.fields[key] = child
	}
	if n := len(child.items); n > 0 {
		return child.items[n-1]
	}
	return child
}

// treeBuilder turns a document that go-toml has accepted into values.
type treeBuilder struct {
	file     string
	newlines []int // their offsets
}

var lineEnds = strings.NewReplacer("\r\n", "\n", "\r", "\n")

func parseTree(file, source string) (*value, error) {
	// A comment in a legacy encoding is harmless. In a value, the
	// replacement character is refused later.
	doc := []byte(strings.ToValidUTF8(lineEnds.Replace(source), "\ufffd"))
	if err := toml.Unmarshal(doc, new(map[string]any)); err != nil {
		return nil, syntaxError(file, doc, err)
	}
	b := treeBuilder{file: file}
	for i, c := range doc {
		if c == '\n' {
			b.newlines = append(b.newlines, i)
		}
	}
	root := newTable("", text.Place{File: file})
	current := root
	var p unstable.Parser
	for p.Reset(doc); p.NextExpression(); {
		if n := p.Expression(); n.Kind == unstable.KeyValue {
			b.assign(current, n)
		} else {
			current = b.open(root, n)
		}
	}
	return root, p.Error()
}

func syntaxError(file string, doc []byte, err error) error {
	p := text.Problem{Place: text.Place{File: file}, Message: strings.TrimPrefix(err.Error(), "toml: ")}
	if decode, ok := errors.AsType[*toml.DecodeError](err); ok {
		p.Line, _ = decode.Position()
		lines := bytes.SplitN(doc, []byte("\n"), p.Line+1)
		p.Message += syntaxHint(string(lines[min(p.Line, len(lines))-1]))
	}
	return text.Problems{p}
}

func syntaxHint(line string) string {
	line, _, _ = strings.Cut(line, "#")
	_, val, assigns := strings.Cut(line, "=")
	switch {
	case strings.ContainsAny(line, "“”‘’"):
		return `; use straight quotes (")`
	case strings.Contains(line, "\u00a0"):
		return "; the line has a no-break space"
	case strings.TrimSpace(line) == "[service]", strings.TrimSpace(line) == "[tunnel]":
		return "; write [" + strings.TrimSpace(line) + "]"
	case assigns && !strings.ContainsAny(val, `"'`) && strings.ContainsAny(val, ":abcdefghijklmnopqrstuvwxyz"):
		return "; names, addresses and durations need quotes"
	}
	return ""
}

func (b *treeBuilder) place(n *unstable.Node) text.Place {
	before, _ := slices.BinarySearch(b.newlines, int(n.Raw.Offset))
	return text.Place{File: b.file, Line: before + 1}
}

// walk follows all but the last part of n's dotted key.
func (b *treeBuilder) walk(table *value, n *unstable.Node) (parent *value, key string, at text.Place) {
	for parts := n.Key(); parts.Next(); {
		key, at = string(parts.Node().Data), b.place(parts.Node())
		if !parts.IsLast() {
			table = table.descend(key, at)
		}
	}
	return table, key, at
}

// open returns the table that a [header] or a [[header]] starts.
func (b *treeBuilder) open(root *value, header *unstable.Node) *value {
	parent, key, at := b.walk(root, header)
	if header.Kind == unstable.ArrayTable {
		if parent.fields[key] == nil {
			parent.fields[key] = &value{key: key, at: at, kind: unstable.Array}
		}
		list := parent.fields[key]
		list.items = append(list.items, newTable(key, at))
	}
	return parent.descend(key, at)
}

func (b *treeBuilder) assign(table *value, pair *unstable.Node) {
	parent, key, at := b.walk(table, pair)
	parent.fields[key] = b.convert(key, at, pair.Value())
}

func (b *treeBuilder) convert(key string, at text.Place, n *unstable.Node) *value {
	if n.Raw.Length > 0 {
		at = b.place(n)
	}
	v := &value{key: key, at: at, kind: n.Kind, text: string(n.Data)}
	if n.Kind == unstable.InlineTable {
		v = newTable(key, at)
	}
	for children := n.Children(); children.Next(); {
		if n.Kind == unstable.InlineTable {
			b.assign(v, children.Node())
		} else {
			v.items = append(v.items, b.convert(key, at, children.Node()))
		}
	}
	return v
}
