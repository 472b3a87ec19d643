package main

import (
	"cmp"
	"fmt"
	"io"
	"math"
	"net/url"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"weir/cmd/internal/api"
	"weir/cmd/internal/table"
	"weir/cmd/internal/text"
	"weir/cmd/internal/wgconf"
)

func peerCommand() *cli.Command {
	const peer = "PEER is a public key, or the name in the comment above its [Peer]."
	tunnel := func() cli.Flag { return &cli.StringFlag{Name: "tunnel", Usage: "in the tunnel `NAME`"} }
	return &cli.Command{Name: "peer", Usage: "list, add and remove WireGuard peers", Description: peer, Subcommands: []*cli.Command{
		remote(cli.Command{Name: "list", Usage: "show peers", Flags: []cli.Flag{tunnel()}}, listPeers),
		remote(cli.Command{Name: "show", Usage: "show one peer in full", ArgsUsage: "PEER", Description: peer, Flags: []cli.Flag{tunnel()}}, showPeer),
		remote(cli.Command{Name: "add", Usage: "add a peer to a tunnel and to its file, or change one", ArgsUsage: "PUBLIC_KEY", Flags: []cli.Flag{
			&cli.StringSliceFlag{Name: "allowed-ips", Usage: "give it the inner addresses in `PREFIX`"},
			&cli.StringFlag{Name: "name", Usage: "call it `NAME`"},
			&cli.StringFlag{Name: "endpoint", Usage: "reach it at `HOST:PORT`"},
			numberFlag("keepalive", "send it a keepalive every `SECONDS`; 0 is off"),
			&cli.StringFlag{Name: "preshared-key-file", Usage: "read its preshared key from `FILE`, or with - from standard input"},
			tunnel(),
		}}, addPeer),
		remote(cli.Command{
			Name: "remove", Usage: "remove a peer from its tunnel and from the tunnel's file",
			ArgsUsage: "PEER", Description: peer, Flags: []cli.Flag{tunnel()},
		}, removePeer),
	}}
}

func endpoint(p api.Peer) string { return table.If(p.Endpoint.IsValid(), p.Endpoint.String()) }

func sinceHandshake(p api.Peer) string {
	if p.LastHandshakeAt.IsZero() {
		return "never"
	}
	return table.Seconds(time.Since(p.LastHandshakeAt).Seconds())
}

var peerColumns = []table.Column[api.Peer]{
	table.Left("TUNNEL", func(p api.Peer) string { return p.Tunnel }),
	table.Left("PUBLIC-KEY", func(p api.Peer) string { return p.PublicKey }),
	table.Left("ENDPOINT", endpoint),
	table.Left("ALLOWED-IPS", func(p api.Peer) string {
		const shown = 2
		more := len(p.AllowedIPs) - shown
		return table.Join(p.AllowedIPs[:min(len(p.AllowedIPs), shown)]) + table.If(more > 0, ",+"+strconv.Itoa(more))
	}),
	table.Right("HANDSHAKE", sinceHandshake),
	table.Right("RX", func(p api.Peer) string { return table.Bytes(p.Rx.Bytes) }),
	table.Right("TX", func(p api.Peer) string { return table.Bytes(p.Tx.Bytes) }),
	table.Right("WORKER", func(p api.Peer) string { return strconv.Itoa(p.Worker) }),
	table.Left("NAME", func(p api.Peer) string { return p.Name }),
}

func listPeers(c *cli.Context, daemon api.Client) error {
	return list(c, peerColumns, api.List[api.Peer](c.Context, daemon, "peers", url.Values{"tunnel": {c.String("tunnel")}}))
}

func showPeer(c *cli.Context, daemon api.Client) error {
	if c.Args().First() == "" {
		return usagef("PEER is empty")
	}
	var found []api.Peer
	for p, err := range api.List[api.Peer](c.Context, daemon, "peers", url.Values{"tunnel": {c.String("tunnel")}, "peer": {c.Args().First()}}) {
		if err != nil {
			return err
		}
		found = append(found, p)
	}
	switch len(found) {
	case 0:
		return fmt.Errorf("no peer has the key or name %s; `weir peer list` shows them", text.Quote(c.Args().First()))
	case 1:
		return show(c, found[0], describePeer)
	}
	return fmt.Errorf("%d peers match; give a public key and --tunnel", len(found))
}

func describePeer(w io.Writer, p api.Peer) {
	handshake := sinceHandshake(p)
	if !p.LastHandshakeAt.IsZero() {
		handshake += " ago, at " + p.LastHandshakeAt.Format(time.RFC3339)
	}
	field(w, "name", p.Name)
	field(w, "public key", p.PublicKey)
	field(w, "preshared key", table.If(p.HasPresharedKey, "(hidden)"))
	field(w, "tunnel", p.Tunnel)
	field(w, "endpoint", cmp.Or(endpoint(p), "unknown"))
	field(w, "allowed IPs", cmp.Or(table.Join(p.AllowedIPs), "none"))
	field(w, "keepalive", table.If(p.KeepaliveSeconds > 0, "every "+table.Seconds(float64(p.KeepaliveSeconds))))
	field(w, "worker", fmt.Sprintf("%d, in bucket %d", p.Worker, p.Bucket))
	field(w, "last handshake", handshake)
	field(w, "handshakes", table.Count(p.Handshakes))
	field(w, "received", traffic(p.Rx))
	field(w, "sent", traffic(p.Tx))
	field(w, "drops", counters(p.Drops))
}

func addPeer(c *cli.Context, daemon api.Client) (err error) {
	add := api.PeerAdd{Tunnel: c.String("tunnel"), PublicKey: c.Args().First(), Name: c.String("name"), Endpoint: c.String("endpoint")}
	if _, err := wgconf.ParseKey(add.PublicKey); err != nil {
		return usagef("PUBLIC_KEY: %w", err)
	}
	for _, s := range c.StringSlice("allowed-ips") {
		p, err := wgconf.ParsePrefix(strings.TrimSpace(s))
		if err != nil {
			return usagef("--allowed-ips: %w", err)
		}
		add.AllowedIPs = append(add.AllowedIPs, p)
	}
	if seconds := optional(c, "keepalive"); seconds != nil {
		if *seconds < 0 || *seconds > math.MaxUint16 {
			return usagef("--keepalive: %d is not between 0 and %d", *seconds, math.MaxUint16)
		}
		add.KeepaliveSeconds = new(uint16(*seconds))
	}
	if c.IsSet("preshared-key-file") {
		if add.PresharedKey, err = readKey(c.String("preshared-key-file"), c.App.Reader); err != nil {
			return fmt.Errorf("read the preshared key: %w", err)
		}
	}
	return change(c, daemon, "peers/add", add, func(e api.PeerEdit) string {
		if e.Result == api.PeerUnchanged {
			return fmt.Sprintf("peer %s is already so in %s and %s", e.PublicKey, e.Tunnel, e.ConfigFile)
		}
		return fmt.Sprintf("%s peer %s in %s and %s", e.Result, e.PublicKey, e.Tunnel, e.ConfigFile)
	})
}

func readKey(path string, in io.Reader) (string, error) {
	if path != "-" {
		f, err := os.Open(path)
		if err != nil {
			return "", err
		}
		defer f.Close()
		in = f
	}
	raw, err := io.ReadAll(io.LimitReader(in, 1024))
	if err != nil {
		return "", err
	}
	key, _, _ := text.Decode(raw)
	key = strings.TrimSpace(key)
	_, err = wgconf.ParseKey(key)
	return key, err
}

func removePeer(c *cli.Context, daemon api.Client) error {
	return change(c, daemon, "peers/remove", api.PeerSelector{Tunnel: c.String("tunnel"), Peer: c.Args().First()}, func(e api.PeerEdit) string {
		if e.Result == api.PeerUnchanged {
			return "no peer has that key or name; nothing was removed"
		}
		return fmt.Sprintf("removed peer %s from %s and %s", e.PublicKey, e.Tunnel, e.ConfigFile)
	})
}
