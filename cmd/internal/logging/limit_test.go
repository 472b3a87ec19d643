package logging

import (
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

type page struct {
	sync.Mutex
	text strings.Builder
}

func (p *page) Write(b []byte) (int, error) {
	p.Lock()
	defer p.Unlock()
	return p.text.Write(b)
}

func (p *page) want(t *testing.T, part string, times int) {
	t.Helper()
	p.Lock()
	defer p.Unlock()
	if got := strings.Count(p.text.String(), part); got != times {
		t.Errorf("%q is there %d times, want %d", part, got, times)
	}
}

func TestRepeatsAreCounted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var out page
		handler, flush := Limit(slog.NewTextHandler(&out, nil))
		log := slog.New(handler)
		for i := range 1000 {
			log.With("from", i).Warn("flood")
		}
		log.Warn("rare")
		out.want(t, "msg=flood from=", burst)
		out.want(t, "msg=rare", 1)

		time.Sleep(period + time.Second)
		out.want(t, `level=WARN msg="suppressed repeats" message=flood count=980`, 1)
		for range burst + 1 {
			log.Warn("flood")
		}
		flush()
		out.want(t, "msg=flood", 2*burst)
		out.want(t, "message=flood count=1\n", 1)
		out.want(t, "suppressed", 2)
	})
}

func TestEndlessMessagesShareAnAllowance(t *testing.T) {
	var out page
	handler, flush := Limit(slog.NewTextHandler(&out, nil))
	for i := range maxMessages + burst + 7 {
		slog.New(handler).Info(fmt.Sprint("number", i))
	}
	flush()
	out.want(t, "msg=number", maxMessages+burst)
	out.want(t, "count=7", 1)
}
