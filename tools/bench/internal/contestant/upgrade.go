package contestant

import (
	"context"
	"encoding/json"
	"fmt"
	"os/exec"
	"path/filepath"

	"weir/internal/netlab"
)

// StartBoth starts a weir that is a relay and a tunnel at once.
func StartBoth(ctx context.Context, h Host, s Spec, relay Relay, tunnel Tunnel) (*Running, error) {
	return start(s, func(r *Running) error {
		r.Interface = "wg" + filepath.Base(r.dir)[len(dirPrefix):]
		file, err := r.write(r.Interface+".conf", wgQuick(tunnel))
		if err != nil {
			return err
		}
		return r.weir(ctx, h, s, fmt.Sprintf("%s[[tunnel]]\nconfig = %q\n", weirService(relay), file))
	})
}

// Upgrade has weir replace its process, and follows it.
func (r *Running) Upgrade(ctx context.Context, binary string) error {
	out, err := exec.CommandContext(ctx, binary, "upgrade", "--json", "--run-dir", r.runDir()).CombinedOutput()
	var answer struct{ To struct{ PID int } }
	if err == nil {
		err = json.Unmarshal(out, &answer)
	}
	if err != nil {
		return fmt.Errorf("weir upgrade: %w: %s", err, out)
	}
	next, err := netlab.Adopt(answer.To.PID)
	if err != nil {
		return err
	}
	old := r.Process
	r.Process = next
	return old.Wait()
}
