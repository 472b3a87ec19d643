package pop

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun/tuntest"

	"weir/internal/netlab"
	"weir/tools/internal/node"
	"weir/tools/internal/swarm"
)

const tunnelPort = 51820

var (
	gatewayKey, clientKey     = swarm.PrivateKey("pop", 0), swarm.PrivateKey("pop", 1)
	innerGateway, innerClient = ip("198.18.0.1"), ip("198.18.0.2")
)

// Tunnel writes the wg-quick file that all nodes share, and returns its [[tunnel]].
func (p *POP) Tunnel() (string, error) {
	path := filepath.Join(p.Dir, "wg0.conf")
	text := fmt.Sprintf("[Interface]\nPrivateKey = %s\nListenPort = %d\nAddress = %s/24\n[Peer]\nPublicKey = %s\nAllowedIPs = %s\n",
		gatewayKey, tunnelPort, innerGateway, clientKey.Public(), innerClient)
	return fmt.Sprintf("[[tunnel]]\nconfig = %q\n", path), os.WriteFile(path, []byte(text), 0o600)
}

// Peer is a wireguard-go client of the tunnel.
type Peer struct{ tun *tuntest.ChannelTUN }

// bindIn opens its sockets in a namespace.
type bindIn struct {
	conn.Bind
	ns *netlab.NS
}

func (b bindIn) Open(port uint16) (receivers []conn.ReceiveFunc, actual uint16, err error) {
	err = b.ns.Do(func() (err error) {
		receivers, actual, err = b.Bind.Open(port)
		return err
	})
	return receivers, actual, err
}

// ConnectPeer starts the client, and returns once a ping has crossed the tunnel.
func (p *POP) ConnectPeer() (*Peer, error) {
	peer := &Peer{tuntest.NewChannelTUN()}
	client := device.NewDevice(peer.tun.TUN(), bindIn{conn.NewStdNetBind(), p.Clients}, device.NewLogger(device.LogLevelSilent, ""))
	p.later(client.Close)
	gateway := gatewayKey.Public()
	err := client.IpcSet(fmt.Sprintf("private_key=%x\npublic_key=%x\nendpoint=%s\nallowed_ip=%s/32\n",
		clientKey[:], gateway[:], netip.AddrPortFrom(VIP4, tunnelPort), innerGateway))
	if err == nil {
		err = client.Up()
	}
	if err == nil {
		_, err = peer.AwaitReply()
	}
	return peer, err
}

// AwaitReply pings ten times a second until an answer comes, and returns how long that took.
func (p *Peer) AwaitReply() (time.Duration, error) {
	for quiet := false; !quiet; { // late answers to earlier pings do not count
		select {
		case <-p.tun.Inbound:
		default:
			quiet = true
		}
	}
	began := time.Now()
	for time.Since(began) < patience {
		p.tun.Outbound <- ping()
		select {
		case <-p.tun.Inbound:
			return time.Since(began), nil
		case <-time.After(100 * time.Millisecond):
		}
	}
	return 0, errors.New("no ping crosses the tunnel")
}

// ping is an ICMP echo request from the client to the gateway.
func ping() []byte {
	packet := slices.Concat([]byte{0x45, 0, 0, 28, 0, 0, 0, 0, 64, 1, 0, 0}, innerClient.AsSlice(), innerGateway.AsSlice(), []byte{8, 0, 0xf7, 0xff, 0, 0, 0, 0})
	sum := 0
	for word := range slices.Chunk(packet[:20], 2) {
		sum += int(word[0])<<8 | int(word[1])
	}
	sum = ^(sum&0xffff + sum>>16)
	packet[10], packet[11] = byte(sum>>8), byte(sum)
	return packet
}

// Node is the one among nodes that last shook hands with the client.
func (p *Peer) Node(nodes []*Node) (latest *Node, err error) {
	var at time.Time
	for _, n := range nodes {
		seen, err := node.Ask[node.Peer](n.Weir, "peer", "show", clientKey.Public().String())
		if err != nil {
			return nil, err
		}
		if seen.LastHandshake.After(at) {
			latest, at = n, seen.LastHandshake
		}
	}
	if latest == nil {
		return nil, errors.New("no node has shaken hands with the client")
	}
	return latest, nil
}
