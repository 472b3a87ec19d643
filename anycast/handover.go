package anycast

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"time"

	"weir/anycast/internal/gate"
	"weir/anycast/internal/speaker"
	"weir/internal/spec"
	"weir/internal/stats"
)

const (
	stateVersion = 1
	// pauseLease is how long the routes of a paused node last.
	pauseLease = 2 * time.Minute
)

// Handover is a Node on its way to another process:
//
//	old.Pause, old.Export -> Adopt, new.Resume -> old.Release
//
// If the new process fails, it calls Release or just ends, and the old one
// calls Resume. Routers notice none of this.
type Handover struct {
	State []byte     // holds no secret
	Files []*os.File // each side closes its own
}

type state struct {
	Version     int                      `json:"version"`
	PipeVersion int                      `json:"pipe_version"`
	SpeakerPID  int                      `json:"speaker_pid"` // 0: there is none just now
	Restarts    int                      `json:"restarts"`
	Speaker     spec.Speaker             `json:"speaker"` // without its neighbours
	Neighbors   []stats.Neighbor         `json:"neighbors"`
	Prefixes    map[netip.Prefix]*prefix `json:"prefixes"`
	Addresses   []netip.Addr             `json:"addresses"`
	Drain       gate.Drain               `json:"drain"`
}

// Pause stops the node's work, and leaves the routes as they are for up to
// two minutes. Changes made meanwhile take effect on Resume.
func (n *Node) Pause() {
	n.halt()
	defer n.mu.Unlock()
	if n.link.process != nil {
		order := n.link.sent
		order.Lease = pauseLease
		n.link.tell(time.Now(), order, &n.options)
	}
}

// Export describes a paused node, which stays whole.
func (n *Node) Export() (h Handover, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if !n.paused {
		return h, errors.New("export the announcements: they are not paused")
	}
	s := state{
		Version: stateVersion, PipeVersion: speaker.Version, Restarts: n.link.restarts, Speaker: n.config.Speaker,
		Neighbors: n.link.neighbors, Prefixes: n.prefixes, Drain: n.drain,
		Addresses: slices.AppendSeq(addressesOf(&n.config), maps.Keys(n.addresses.retiring)),
	}
	s.Speaker.Neighbors = nil
	if n.link.process != nil {
		s.SpeakerPID = n.link.process.PID
	}
	if h.State, err = json.Marshal(s); err == nil && n.link.process != nil {
		h.Files, err = n.link.process.Files()
	}
	return h, err
}

// Adopt is New for a node that another process has exported. c may differ
// from that node's configuration as it may in a reload.
func Adopt(c spec.Anycast, o Options, h Handover) (*Node, error) {
	var s state
	err := json.Unmarshal(h.State, &s)
	switch {
	case s.Version != 0 && s.Version != stateVersion:
		return nil, fmt.Errorf("the announcements' state has version %d, but this build reads %d", s.Version, stateVersion)
	case err != nil:
		return nil, fmt.Errorf("read the announcements' state: %w", err)
	case s.PipeVersion != speaker.Version:
		return nil, fmt.Errorf("the speaker has version %d of the pipe, but this build has %d; drain the node and restart it", s.PipeVersion, speaker.Version)
	}
	if err := compatible(s.Speaker, c.Speaker); err != nil {
		return nil, err
	}
	n := newNode(c, o)
	maps.Copy(n.prefixes, s.Prefixes)
	n.drain = s.Drain
	n.retire(s.Addresses)
	n.link = link{started: time.Now().Add(-restartPause), restarts: s.Restarts, neighbors: s.Neighbors}
	if err := n.keepAddresses(time.Now()); err != nil {
		return nil, err
	}
	if s.SpeakerPID != 0 {
		if n.link.process, err = speaker.Adopt(s.SpeakerPID, h.Files); err != nil {
			return nil, err
		}
	}
	return n, nil
}

// Release ends the node and leaves its speaker and addresses to another.
func (n *Node) Release() {
	n.halt()
	defer n.mu.Unlock()
	if n.link.process != nil {
		n.link.process.Release()
	}
	n.link.process, n.link.released = nil, true
}
