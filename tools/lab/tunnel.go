package lab

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"

	"weir/tools/internal/node"
	"weir/tools/internal/numbered"
	"weir/tools/internal/swarm"
)

const tunnelPort = 51820

// The two ends inside the tunnel.
var (
	innerGateway = netip.MustParsePrefix("198.18.0.1/24")
	innerClient  = netip.MustParsePrefix("198.18.0.2/24")
)

// tunnelKeys are the private keys of the tunnel's two ends.
type tunnelKeys struct{ gateway, client swarm.Key }

// prepareTunnel writes a wg-quick file and returns its [[tunnel]] table. Where
// we may not make TUN devices it returns none, and the demo says so.
func (s *stage) prepareTunnel() (table string, err error) {
	probe, err := os.OpenFile("/dev/net/tun", os.O_RDWR, 0)
	if err != nil {
		s.noTunnel = err
		return "", nil
	}
	_ = probe.Close()
	seed := rand.Text()
	s.keys = tunnelKeys{swarm.PrivateKey(seed, 0), swarm.PrivateKey(seed, 1)}
	const file = dir + "/wg0.conf"
	text := fmt.Sprintf("[Interface]\nPrivateKey = %s\nListenPort = %d\nAddress = %s\n\n[Peer]\nPublicKey = %s\nAllowedIPs = %s\n",
		s.keys.gateway, tunnelPort, innerGateway, s.keys.client.Public(), innerClient.Addr())
	return fmt.Sprintf("[[tunnel]]\nconfig = %q\n", file), os.WriteFile(file, []byte(text), 0o600)
}

// connectClient runs wireguard-go among the clients.
func (s *stage) connectClient() error {
	const name = "wg0"
	tunDevice, err := tun.CreateTUN(name, device.DefaultMTU)
	if err != nil {
		return err
	}
	client := device.NewDevice(tunDevice, conn.NewDefaultBind(), device.NewLogger(device.LogLevelSilent, ""))
	s.later(client.Close)
	gateway := s.keys.gateway.Public()
	err = client.IpcSet(fmt.Sprintf("private_key=%x\npublic_key=%x\nendpoint=%s\nallowed_ip=%s\n",
		s.keys.client[:], gateway[:], vip(tunnelPort), innerGateway.Masked()))
	if err != nil {
		return err
	}
	if err := s.Clients.SetUp(name); err != nil {
		return err
	}
	if err := s.Clients.AddAddrs(name, innerClient.String()); err != nil {
		return err
	}
	return client.Up()
}

func (s *show) tunnel(ctx context.Context) error {
	const duration = 2 * time.Second
	if s.noTunnel != nil {
		s.heading("WireGuard: left out, as it needs a TUN device (%v)", s.noTunnel)
		return nil
	}
	s.heading("WireGuard: weir ends a wireguard-go client's tunnel, and moves it for %v", duration)
	if err := s.connectClient(); err != nil {
		return fmt.Errorf("start wireguard-go: %w", err)
	}
	server := netip.AddrPortFrom(innerGateway.Addr(), echoPort)
	echo, err := numbered.Listen(s.Node, server)
	if err != nil {
		return err
	}
	defer echo.Close()
	flow, err := s.open(server, numbered.Shape{Size: 1300, Window: 64, Train: 16})
	if err != nil {
		return fmt.Errorf("cross the tunnel: %w", err)
	}
	peer, err := s.peer()
	if err != nil {
		return err
	}
	if err := s.moveUnder(ctx, []*numbered.Flow{flow}, map[int]int{peer.Bucket: peer.Worker}, duration); err != nil {
		return err
	}
	if peer, err = s.peer(); err != nil {
		return err
	}
	s.line("%s MiB decrypted, %s MiB encrypted; handshakes: %d", commas(peer.Rx.Bytes>>20), commas(peer.Tx.Bytes>>20), peer.Handshakes)
	return nil
}

func (s *stage) peer() (node.Peer, error) {
	return node.Ask[node.Peer](s.weir, "peer", "show", s.keys.client.Public().String())
}
