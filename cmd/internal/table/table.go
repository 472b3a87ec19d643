// Package table prints aligned columns, and the numbers in them, for people.
package table

import (
	"bufio"
	"io"
	"iter"
	"strings"
	"unicode/utf8"

	"weir/cmd/internal/text"
)

// lookahead is how many rows set the widths before any is printed. A later
// row may widen a column, so memory stays flat however long the table.
const lookahead = 4096

// Column shows one thing about a T.
type Column[T any] struct {
	title string
	right bool
	cell  func(T) string
}

// Left is a column of words.
func Left[T any](title string, cell func(T) string) Column[T] { return Column[T]{title, false, cell} }

// Right is a column of quantities.
func Right[T any](title string, cell func(T) string) Column[T] { return Column[T]{title, true, cell} }

// Write prints rows under their titles. If the first row is an error, it prints nothing.
func Write[T any](w io.Writer, columns []Column[T], rows iter.Seq2[T, error]) error {
	p := printer[T]{out: bufio.NewWriterSize(w, 64<<10), columns: columns, widths: make([]int, len(columns))}
	p.add(func(c Column[T]) string { return c.title })
	count := 0
	for row, err := range rows {
		if err != nil {
			if count > 0 {
				_ = p.flush()
			}
			return err
		}
		p.add(func(c Column[T]) string { return c.cell(row) })
		if count++; count%lookahead == 0 {
			if err := p.flush(); err != nil {
				return err
			}
		}
	}
	return p.flush()
}

// Rows presents a slice to Write.
func Rows[T any](rows []T) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for _, row := range rows {
			if !yield(row, nil) {
				return
			}
		}
	}
}

type printer[T any] struct {
	out     *bufio.Writer
	columns []Column[T]
	widths  []int
	cells   []string // of the rows not yet printed
}

func (p *printer[T]) add(cell func(Column[T]) string) {
	for i, c := range p.columns {
		s := text.Escape(cell(c))
		if s == "" {
			s = "-" // keeps the columns countable for awk
		}
		p.widths[i] = max(p.widths[i], utf8.RuneCountInString(s))
		p.cells = append(p.cells, s)
	}
}

func (p *printer[T]) flush() error {
	for n, s := range p.cells {
		i := n % len(p.columns)
		last := i == len(p.columns)-1
		pad := strings.Repeat(" ", p.widths[i]-utf8.RuneCountInString(s))
		switch {
		case p.columns[i].right:
			s = pad + s
		case !last:
			s += pad
		}
		gap := "  "
		if last {
			gap = "\n"
		}
		_, _ = p.out.WriteString(s) // an error sticks
		_, _ = p.out.WriteString(gap)
	}
	p.cells = p.cells[:0]
	return p.out.Flush()
}
