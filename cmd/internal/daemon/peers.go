package daemon

import (
	"iter"

	"weir/cmd/internal/api"
)

func (d *daemon) Peers(s api.PeerSelector) (iter.Seq[api.Peer], error) { return d.tunnels.Peers(s) }
func (d *daemon) AddPeer(p api.PeerAdd) (api.PeerEdit, error)          { return d.tunnels.AddPeer(p) }
func (d *daemon) RemovePeer(s api.PeerSelector) (api.PeerEdit, error)  { return d.tunnels.RemovePeer(s) }
