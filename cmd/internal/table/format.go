package table

import (
	"fmt"
	"strconv"
	"strings"
)

// Count writes n with separators: 1,234,567.
func Count[T int | uint64](n T) string {
	s := strconv.FormatUint(uint64(n), 10)
	for i := len(s) - 3; i > 0; i -= 3 {
		s = s[:i] + "," + s[i:]
	}
	return s
}

// Bytes writes n in binary units: 1.5MiB.
func Bytes(n uint64) string {
	if n < 1024 {
		return fmt.Sprintf("%dB", n)
	}
	size, unit := float64(n)/1024, 0
	for ; size >= 1023.95; unit++ {
		size /= 1024
	}
	return fmt.Sprintf("%.1f%ciB", size, "KMGTPE"[unit])
}

// Seconds writes a duration in its two largest units: 3m20s, 2d4h.
func Seconds(seconds float64) string {
	const minute, hour, day = 60, 3600, 86400
	two := func(major int64, majorUnit string, minor int64, minorUnit string) string {
		if minor == 0 {
			return fmt.Sprintf("%d%s", major, majorUnit)
		}
		return fmt.Sprintf("%d%s%d%s", major, majorUnit, minor, minorUnit)
	}
	switch s := int64(seconds); {
	case s < 10:
		return strings.TrimSuffix(fmt.Sprintf("%.1f", max(seconds, 0)), ".0") + "s"
	case s < minute:
		return fmt.Sprintf("%ds", s)
	case s < hour:
		return two(s/minute, "m", s%minute, "s")
	case s < day:
		return two(s/hour, "h", s%hour/minute, "m")
	default:
		return two(s/day, "d", s%day/hour, "h")
	}
}

// Join writes a list with commas and no spaces, so it stays one column.
func Join[T fmt.Stringer](items []T) string {
	words := make([]string, len(items))
	for i, item := range items {
		words[i] = item.String()
	}
	return strings.Join(words, ",")
}

// If is word when on is true, and otherwise empty.
func If(on bool, word string) string {
	if on {
		return word
	}
	return ""
}
