package text

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/xrash/smetrics"
)

// Escape spells out the characters of s that a terminal would act on or hide.
func Escape(s string) string {
	if !strings.ContainsFunc(s, func(r rune) bool { return r == utf8.RuneError || !unicode.IsGraphic(r) }) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if unicode.IsGraphic(r) && (r != utf8.RuneError || size > 1) {
			b.WriteRune(r)
		} else {
			quoted := strconv.Quote(s[:size])
			b.WriteString(quoted[1 : len(quoted)-1])
		}
		s = s[size:]
	}
	return b.String()
}

var keyLike = regexp.MustCompile(`[A-Za-z0-9+/]{32,}=?`)

// Quote shows a faulty value in a message. It is cut short, and anything that
// looks like a key is hidden: a slip of the editor can put a secret anywhere.
func Quote(s string) string {
	const limit = 80
	s = keyLike.ReplaceAllString(s[:min(len(s), 4*limit)], "(hidden)")
	if len(s) > limit {
		s = s[:limit] + "..."
	}
	return strconv.Quote(s)
}

// Nearest returns the word of known that takes the fewest edits to reach.
func Nearest(word string, known []string) string {
	word = strings.ToLower(word[:min(len(word), 64)])
	best, least := "", 0
	for _, k := range known {
		lower := strings.ToLower(k)
		cost := smetrics.WagnerFischer(word, lower, 1, 1, 2)
		if len(word) > 2 && strings.Contains(lower, word) {
			cost = min(cost, 2) // "timeout" means "idle_timeout"
		}
		if best == "" || cost < least {
			best, least = k, cost
		}
	}
	return best
}

// Count is n and the noun, in the plural where n needs it.
func Count(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}
