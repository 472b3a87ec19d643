package lab

import (
	"fmt"
	"io"
	"strconv"
	"strings"
)

// printer lays out the demo's output.
type printer struct{ out io.Writer }

func (p printer) heading(format string, args ...any) { fmt.Fprintf(p.out, "\n"+format+"\n", args...) }

func (p printer) line(format string, args ...any) { fmt.Fprintf(p.out, "  "+format+"\n", args...) }

// bar draws part's share of whole.
func (p printer) bar(label string, part, whole int, unit string) {
	const width = 32
	filled := min(width, (width*part+whole/2)/max(whole, 1))
	p.line("%-10s %s%s %6s %s", label, strings.Repeat("█", filled), strings.Repeat("·", width-filled), commas(part), unit)
}

func commas(n int) string {
	if n < 1000 {
		return strconv.Itoa(n)
	}
	return fmt.Sprintf("%s,%03d", commas(n/1000), n%1000)
}
