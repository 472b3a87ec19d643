package tunnel

import (
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gaissmai/bart"

	"weir/datapath/internal/noise"
	"weir/internal/inet"
	"weir/internal/spec"
)

// Device is one tunnel. Only the controller changes it, one change at a time.
type Device struct {
	ID  int  // 1 to spec.MaxTunnels
	USO bool // the TUN takes trains of UDP
	MTU atomic.Int32

	gateway  *Gateway
	identity atomic.Pointer[noise.Identity] // nil without a private key
	routes   atomic.Pointer[routes]

	mu    sync.RWMutex // for the handshake goroutines' reads of byKey
	byKey map[spec.Key]*Peer

	privateKey spec.Key
	inOrder    []*Peer // may include peers that are gone
}

// routes says which peer has an inner address. It never changes once published.
type routes struct {
	table      *bart.Table[*Peer]
	generation uint64
}

func (r *routes) lookup(ip *inet.IP) *Peer {
	p, _ := r.table.Lookup(netip.AddrFrom16(*ip).Unmap())
	return p
}

// NewDevice makes a tunnel with no key and no peers.
func (g *Gateway) NewDevice(id int) *Device {
	d := &Device{ID: id, gateway: g, byKey: map[spec.Key]*Peer{}}
	d.routes.Store(&routes{table: new(bart.Table[*Peer]), generation: 1})
	return d
}

// Peer returns the peer with a public key, or nil.
func (d *Device) Peer(key spec.Key) *Peer {
	d.mu.RLock()
	defer d.mu.RUnlock()
	return d.byKey[key]
}

// Peers returns the peers in the order in which they were added.
func (d *Device) Peers() []*Peer { return slices.DeleteFunc(slices.Clone(d.inOrder), isGone) }

func isGone(p *Peer) bool { return p.gone }

// Len is the number of peers.
func (d *Device) Len() int { return len(d.byKey) }

// Keys returns the tunnel's own keys, which are zero if it has none.
func (d *Device) Keys() (private, public spec.Key) {
	if id := d.identity.Load(); id != nil {
		public = id.Public
	}
	return d.privateKey, public
}
