package probe

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"strconv"

	"weir/internal/spec"
)

const maxHTTPReply = 16 << 10

func httpRequest(p *spec.Probe, to netip.AddrPort) []byte {
	return fmt.Appendf(nil, "GET %s HTTP/1.1\r\nHost: %s\r\nUser-Agent: weir\r\nConnection: close\r\n\r\n", cmp.Or(p.Path, "/"), cmp.Or(p.Host, to.String()))
}

var statusLine = regexp.MustCompile(`^HTTP/1\.\d ([1-9]\d\d)(?: |$)`)

// judgeHTTP reads as far as the final status line. want is 0 for any status
// from 200 to 399.
func judgeHTTP(reply io.Reader, want int) error {
	lines := bufio.NewScanner(io.LimitReader(reply, maxHTTPReply))
	for lines.Scan() {
		match := statusLine.FindStringSubmatch(lines.Text())
		if match == nil {
			return fmt.Errorf("the reply %.32q is not HTTP", lines.Text())
		}
		status, _ := strconv.Atoi(match[1])
		if status == want || want == 0 && status >= 200 && status < 400 {
			return nil
		} else if status >= 200 {
			return fmt.Errorf("HTTP status %d", status)
		}
		for lines.Scan() && lines.Text() != "" { //nolint:revive // skips an interim response's header
		}
	}
	return cmp.Or(lines.Err(), errors.New("the connection ended without an HTTP response"))
}
