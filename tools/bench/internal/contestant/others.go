package contestant

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os/exec"
	"path/filepath"
	"strings"

	"weir/tools/bench/internal/meter"
)

// nginxConfig has the settings of a tuned UDP proxy: a socket for each worker
// with weir's buffer sizes, every waiting datagram read at each wake-up, no
// log, and sessions that last. Debian builds the stream module apart.
const nginxConfig = `%s
daemon off;
pid nginx.pid;
error_log stderr error;
worker_processes %d;
worker_rlimit_nofile 16384;
events { worker_connections 16384; multi_accept on; }
stream {
	upstream pool { %s }
	server {
		listen %s udp reuseport rcvbuf=4m sndbuf=4m;
		proxy_pass pool;
		proxy_timeout 1h;
	}
}
`

func (r *Running) nginx(ctx context.Context, h Host, s Spec, job Relay) error {
	var module, servers string
	if found, _ := filepath.Glob("/usr/lib*/nginx/modules/ngx_stream_module.so"); found != nil {
		module = fmt.Sprintf("load_module %s;", found[0])
	}
	for _, backend := range job.Backends {
		servers += fmt.Sprintf("server %s max_fails=0; ", backend)
	}
	workers := max(s.Workers, 1)
	file, err := r.write("nginx.conf", fmt.Sprintf(nginxConfig, module, workers, servers, job.Listen))
	if err != nil {
		return err
	}
	return r.run(ctx, h, exec.Command(h.Binaries[Nginx], "-p", r.dir, "-c", file, "-e", "stderr"), func() error {
		if len(meter.Family(r.PID())) <= workers {
			return errors.New("its workers have not started")
		}
		return nil
	})
}

func (r *Running) wireGuardGo(ctx context.Context, h Host, job Tunnel) error {
	var request strings.Builder
	fmt.Fprintf(&request, "set=1\nprivate_key=%x\nlisten_port=%d\n", job.PrivateKey[:], job.Port)
	for _, p := range job.Peers {
		fmt.Fprintf(&request, "public_key=%x\nallowed_ip=%s\n", p.PublicKey[:], p.Allowed)
		if p.Endpoint.IsValid() {
			fmt.Fprintf(&request, "endpoint=%s\n", p.Endpoint)
		}
	}
	err := r.run(ctx, h, exec.Command(h.Binaries[WireGuardGo], "-f", r.Interface), func() error {
		return uapi(r.Interface, request.String())
	})
	if err != nil {
		return err
	}
	if err := h.NS.SetUp(r.Interface); err != nil {
		return err
	}
	return h.NS.AddAddrs(r.Interface, job.Address.String())
}

func uapi(device, request string) error {
	conn, err := net.Dial("unix", "/var/run/wireguard/"+device+".sock")
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := io.WriteString(conn, request+"\n"); err != nil {
		return err
	}
	reply, err := bufio.NewReader(conn).ReadString('\n')
	if err == nil && reply != "errno=0\n" {
		return fmt.Errorf("it answers its configuration with %q", reply)
	}
	return err
}
