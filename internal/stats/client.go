package stats

import (
	"net/netip"
	"time"

	"weir/internal/drop"
)

// Matches reports whether the filter selects a client, whatever its service.
func (f *FlowFilter) Matches(client netip.AddrPort) bool {
	return (f.Port == 0 || f.Port == client.Port()) && (!f.Client.IsValid() || f.Client.Contains(client.Addr()))
}

// Choice says what chose a flow's backend.
type Choice uint8

// The choices.
const (
	ByHash Choice = iota
	ByPin
	ByHint
)

func (c Choice) String() string { return [...]string{"hash", "pin", "hint"}[c] }

// Ending says why a flow ended.
type Ending uint8

// The endings.
const (
	EndIdle Ending = iota
	EndAnswered
	EndUnanswered
	EndKilled
	EndBlocked
	EndEvicted
	EndBackendDown
	EndReconfigured
)

func (e Ending) String() string {
	return [...]string{"idle", "answered", "unanswered", "killed", "blocked", "evicted", "backend_down", "reconfigured"}[e]
}

// EndedFlow is a flow as it was when it ended, Idle ago.
type EndedFlow struct {
	Flow
	Cause Ending
}

// ClientDrops counts the drops of one client for one reason.
type ClientDrops struct {
	Client  netip.AddrPort
	Reason  drop.Reason
	Packets uint64
	Idle    time.Duration // since the last
}

// History is what the workers remember of some clients.
type History struct {
	Drops []ClientDrops
	Ended []EndedFlow
}

// Forecast is what a listener would do with a client's first packet, hints aside.
type Forecast struct {
	Service         string
	Listen, Backend netip.AddrPort
	Choice          Choice
	Drop            drop.Reason
	Bucket, Worker  int // -1 without the client's port, or on a wildcard listener
	// Varies means that Backend depends on the client's port, which was not given.
	Varies bool
}
