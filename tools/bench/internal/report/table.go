package report

import (
	"fmt"
	"strings"
	"unicode/utf8"
)

// Table is a Markdown table. Its name is that of its markers in the docs.
type Table struct {
	Name string
	Head []string
	Rows [][]string
}

func (t *Table) add(cells ...string) { t.Rows = append(t.Rows, cells) }

var cellEscaper = strings.NewReplacer("|", `\|`, "\n", " ", "\r", " ", "\x1b", " ")

// String lines the columns up, so that the table reads well on a terminal too.
func (t Table) String() string {
	widths := make([]int, len(t.Head))
	rows := append([][]string{t.Head}, t.Rows...)
	for _, row := range rows {
		for i, cell := range row {
			widths[i] = max(widths[i], utf8.RuneCountInString(cellEscaper.Replace(cell)))
		}
	}
	var b strings.Builder
	for n, row := range rows {
		for i, cell := range row {
			fmt.Fprintf(&b, "| %-*s ", widths[i], cellEscaper.Replace(cell))
		}
		b.WriteString("|\n")
		if n == 0 {
			for _, width := range widths {
				b.WriteString("|" + strings.Repeat("-", width+2))
			}
			b.WriteString("|\n")
		}
	}
	return b.String()
}

// Rewrite puts each table between its markers in doc, <!-- bench:NAME --> and
// <!-- /bench:NAME -->, and leaves all else as it is.
func Rewrite(doc string, tables []Table) (string, error) {
	for _, t := range tables {
		opening, closing := "<!-- bench:"+t.Name+" -->", "<!-- /bench:"+t.Name+" -->"
		before, rest, opened := strings.Cut(doc, opening)
		_, after, closed := strings.Cut(rest, closing)
		if !opened || !closed {
			return "", fmt.Errorf("no %s followed by %s", opening, closing)
		}
		doc = before + opening + "\n" + t.String() + "\n" + closing + after
	}
	return doc, nil
}
