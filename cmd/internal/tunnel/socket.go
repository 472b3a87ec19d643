package tunnel

import (
	"cmp"
	"net"
	"os"
	"path/filepath"

	"weir/cmd/internal/door"
	"weir/cmd/internal/uapi"
	"weir/internal/stats"
)

// wgDir is the only place in which wg and wgctrl look.
const wgDir = "/var/run/wireguard"

func (t *tunnel) serveUAPI(o Options) error {
	l, err := t.listen(o.Door, cmp.Or(o.UAPIDir, wgDir), t.name)
	if err != nil && o.UAPIDir == "" {
		f := stats.Fallback{Feature: t.socket, Cause: err.Error()}
		if l, err = t.listen(o.Door, o.RunDir, "uapi-"+t.name); err == nil {
			f.Using = t.socket
			t.fallbacks = append(t.fallbacks, f)
			t.log.Warn("falling back; wg will not find the tunnel", "feature", f.Feature, "using", f.Using, "cause", f.Cause)
		}
	}
	if err != nil {
		return err
	}
	t.undo = append(t.undo, uapi.Serve(l, t, t.log))
	return nil
}

func (t *tunnel) listen(d *door.Door, dir, name string) (net.Listener, error) {
	t.socket, t.ownsDir = filepath.Join(dir, name+".sock"), false
	if _, err := os.Stat(dir); err != nil {
		if err := os.MkdirAll(dir, 0o755); err != nil { //nolint:gosec // as wireguard-go makes it; the sockets are private
			return nil, err
		}
		t.ownsDir = true
		t.undo = append(t.undo, func() { _ = os.Remove(dir) }) // unless another program uses it by now
	}
	return d.Unix(t.socket)
}
