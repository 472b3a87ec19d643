package report

import (
	"fmt"
	"html"
	"math"
	"strings"
)

// The chart's layout, in pixels, and its colours.
const (
	chartWidth = 820
	plotLeft   = 180
	plotWidth  = 500
	plotTop    = 84
	rowHeight  = 44
	barHeight  = 20

	ink, faint, grid, blue, red = "#1f2328", "#59636e", "#d8dee4", "#4493f8", "#cf222e"
)

type bar struct {
	run   Run
	ratio Spread
	rate  float64
}

// Chart draws, as SVG, weir's ratio to its rival in each workload, with the
// range and the targets. It is empty if r has no ratio.
func (r Results) Chart() string {
	var bars []bar
	top := 2.0
	for _, workload := range contests {
		run := r.Find(workload)
		ours := run.Of(URing)
		if ratio := ours.Ratio(run.Of(run.Baseline), Rate); !math.IsNaN(ratio.Median) {
			bars = append(bars, bar{run, ratio, ours.median(Rate)})
			for _, v := range append([]float64{ratio.Max}, run.Targets...) {
				top = max(top, math.Ceil(v))
			}
		}
	}
	if len(bars) == 0 {
		return ""
	}
	c := canvas{top: top}
	bottom := float64(plotTop + rowHeight*len(bars))
	fmt.Fprintf(&c, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%g" viewBox="0 0 %[1]d %[2]g" font-family="sans-serif" role="img">`+"\n", chartWidth, bottom+56)
	c.WriteString("<title>weir against nginx and wireguard-go</title>\n")
	c.rect(0, 0, chartWidth, bottom+56, "#ffffff")
	c.text(20, 32, 18, "start", ink, "Work done for each CPU-second, as a multiple of the rival's")
	c.text(20, 56, 12, "start", faint, "Bars are medians of alternating pairs, black lines their range, and red marks the targets.")
	for tick := 0.0; tick <= top; tick += math.Ceil(top / 10) {
		c.rect(c.x(tick)-0.5, plotTop-8, 1, bottom-plotTop+8, grid)
		c.text(c.x(tick), bottom+16, 12, "middle", faint, fmt.Sprint(tick, "×"))
	}
	for i, b := range bars {
		c.bar(float64(plotTop+rowHeight*i+rowHeight/2), b)
	}
	c.text(20, bottom+42, 12, "start", faint, bars[0].run.Machine)
	return c.String() + "</svg>\n"
}

type canvas struct {
	strings.Builder
	top float64 // the ratio at the right edge
}

func (c *canvas) x(ratio float64) float64 { return plotLeft + plotWidth*ratio/c.top }

func (c *canvas) bar(y float64, b bar) {
	c.text(plotLeft-12, y-2, 14, "end", ink, b.run.Workload)
	c.text(plotLeft-12, y+13, 11, "end", faint, "against "+b.run.Baseline)
	c.rect(plotLeft, y-barHeight/2, c.x(b.ratio.Median)-plotLeft, barHeight, blue)
	c.rect(c.x(b.ratio.Min), y-1, c.x(b.ratio.Max)-c.x(b.ratio.Min), 2, ink)
	for _, target := range b.run.Targets {
		c.rect(c.x(target)-1, y-barHeight/2-4, 2, barHeight+8, red)
	}
	c.text(plotLeft+plotWidth+16, y-2, 14, "start", ink, Figure(b.ratio.Median)+"×")
	c.text(plotLeft+plotWidth+16, y+13, 11, "start", faint, withUnit(b.rate, " "+b.run.Unit))
}

func (c *canvas) rect(x, y, width, height float64, colour string) {
	fmt.Fprintf(c, `<rect x="%.1f" y="%.1f" width="%.1f" height="%.1f" fill="%s"/>`+"\n", x, y, width, height, colour)
}

func (c *canvas) text(x, y float64, size int, anchor, colour, text string) {
	fmt.Fprintf(c, `<text x="%.1f" y="%.1f" font-size="%d" text-anchor="%s" fill="%s">%s</text>`+"\n", x, y, size, anchor, colour, html.EscapeString(text))
}
