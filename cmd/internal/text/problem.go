package text

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Place is where something was written: a line of a file, or a flag.
type Place struct {
	File string
	Line int // 0 for the file as a whole
	Flag string
}

func (p Place) String() string {
	switch {
	case p.Flag != "":
		return "--" + p.Flag
	case p.Line == 0:
		return p.File
	}
	return fmt.Sprintf("%s:%d", p.File, p.Line)
}

// Problem is an error or a warning about a Place.
type Problem struct {
	Place
	Message string
}

func (p Problem) String() string { return Escape(p.Place.String() + ": " + p.Message) }

// maxProblems keeps the complaints about a generated file readable.
const maxProblems = 100

// Problems collects problems. Past a limit, it only says that there are more.
type Problems []Problem //nolint:errname // it holds warnings too

// Addf adds a problem.
func (ps *Problems) Addf(at Place, format string, args ...any) {
	switch {
	case len(*ps) < maxProblems:
		*ps = append(*ps, Problem{at, fmt.Sprintf(format, args...)})
	case len(*ps) == maxProblems:
		*ps = append(*ps, Problem{at, fmt.Sprintf("more than %d problems; the rest are not shown", maxProblems)})
	}
}

// Sort orders the problems by file and line.
func (ps Problems) Sort() {
	slices.SortStableFunc(ps[:min(len(ps), maxProblems)], func(a, b Problem) int {
		return cmp.Or(cmp.Compare(a.File, b.File), cmp.Compare(a.Line, b.Line))
	})
}

// Error has one line for each problem.
func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.String()
	}
	return strings.Join(lines, "\n")
}
