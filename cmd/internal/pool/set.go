// Package pool keeps the datapath's services in step with the configuration,
// the backends' health and addresses, and the operator's drains and pins.
package pool

import (
	"context"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"weir/cmd/internal/health"
	"weir/cmd/internal/state"
	"weir/datapath"
	"weir/internal/spec"
	"weir/internal/stats"
)

const (
	// pause lets changes of health that come together be applied together.
	pause      = 20 * time.Millisecond
	retryDelay = time.Second
)

// Datapath is what relays the services' packets.
type Datapath interface {
	Apply([]datapath.Service) error
	Stats() stats.Node
}

// Options is what a Set works with.
type Options struct {
	Datapath Datapath
	Monitor  *health.Monitor
	Saved    *state.Store
	Log      *slog.Logger
	From     Memory // what an earlier Set knew, if there was one
}

// Memory is what a Set has learned, as plain values. Its drains and pins are
// not here, because they are in the saved state.
type Memory struct {
	Health  map[string]health.State `json:"health"`  // by SERVICE/ADDRESS
	Answers map[string]Answer       `json:"answers"` // by host name
	Probed  map[string]bool         `json:"probed"`  // by service
}

// Set is a node's services. It is safe for concurrent use.
type Set struct {
	Options
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
	wake    chan struct{}
	lookups chan struct{} // a slot for each that is under way
	summary atomic.Pointer[summary]

	// saving is held from before an order is saved until it is in force. A
	// slow disk then holds up other orders, but no change of health.
	saving sync.Mutex

	mu        sync.Mutex
	following bool
	wanted    []spec.Service
	services  []*service // as the datapath has them
	drains    map[Ref]drain
	pins      map[pinKey]pin
	answers   map[string]Answer
	watches   map[Ref]*watch
	resolvers map[name]context.CancelFunc
}

// Start serves services. A name that does not resolve does not stop it.
func Start(ctx context.Context, services []spec.Service, o Options) (*Set, error) {
	s := &Set{
		Options: o, wake: make(chan struct{}, 1), lookups: make(chan struct{}, maxLookups), wanted: services,
		answers: map[string]Answer{}, watches: map[Ref]*watch{}, resolvers: map[name]context.CancelFunc{},
	}
	s.summary.Store(&summary{changed: make(chan struct{})})
	if err := s.loadDrains(); err != nil {
		return nil, err
	}
	if err := s.loadPins(); err != nil {
		return nil, err
	}
	maps.Copy(s.answers, o.From.Answers)
	for host, answer := range s.lookUpNew(ctx, services) {
		s.noteAnswer(host, answer)
	}
	s.ctx, s.cancel = context.WithCancel(context.WithoutCancel(ctx))
	if err := s.locked(s.reconcile); err != nil {
		s.cancel()
		return nil, err
	}
	return s, nil
}

// Follow starts the probes, and keeps the datapath up to date from here on.
// Call it once the node has bound its ports, which a probe could otherwise take.
func (s *Set) Follow() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.following = true
	s.syncWatches()
	s.running.Go(s.follow)
}

// Close stops changing the datapath, and leaves it serving.
func (s *Set) Close() {
	s.cancel()
	s.running.Wait()
	for _, w := range s.watches {
		w.Stop()
	}
}

// Memory returns what a successor needs to carry on without a change.
func (s *Set) Memory() Memory {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.memory()
}

func (s *Set) memory() Memory {
	m := Memory{Health: map[string]health.State{}, Answers: maps.Clone(s.answers), Probed: map[string]bool{}}
	for ref, w := range s.watches {
		m.Health[ref.String()] = w.State()
	}
	for _, v := range s.services {
		m.Probed[v.Name] = v.probed
	}
	return m
}

func (s *Set) locked(f func() error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return f()
}

func (s *Set) poke() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// follow reconciles after each poke and at each drain's deadline.
func (s *Set) follow() {
	for {
		s.mu.Lock()
		wait := s.untilDeadline(time.Now())
		if err := s.reconcile(); err != nil {
			s.Log.Error("could not update the services", "error", err)
			wait = retryDelay
		}
		s.mu.Unlock()
		select {
		case <-s.ctx.Done():
			return
		case <-time.After(pause):
		}
		select {
		case <-s.ctx.Done():
			return
		case <-s.wake:
		case <-time.After(wait):
		}
	}
}

// reconcile gives the datapath the services as they should be now. If the
// datapath refuses, nothing changes.
func (s *Set) reconcile() error {
	now, listeners := time.Now(), listenersOf(s.wanted)
	old := make(map[string]*service, len(s.services))
	for _, v := range s.services {
		old[v.Name] = v
	}
	next := make([]*service, len(s.wanted))
	applied := make([]datapath.Service, len(s.wanted))
	for i, want := range s.wanted {
		next[i] = s.build(want, old[want.Name], listeners, now)
		applied[i] = datapath.Service{Service: next[i].Service, Pool: next[i].pool}
	}
	if !slices.EqualFunc(s.services, next, func(a, b *service) bool { return a.pool == b.pool }) {
		if err := s.Datapath.Apply(applied); err != nil {
			return err
		}
	}
	s.services = next
	for _, v := range next {
		s.logHealth(old[v.Name], v)
	}
	if s.following {
		s.syncWatches()
		s.From = Memory{}
	}
	s.syncResolvers()
	s.publish()
	return nil
}

// Health sums up a service's backends.
type Health struct {
	Backends, Drained int
	Healthy           int  // up or unchecked, and not drained; backups count
	Probed            bool // the service's first probes have all finished
}

type summary struct {
	health   map[string]Health
	services []spec.Service
	changed  chan struct{}
}

// Health returns each service's Health, which the caller must not change, and
// a channel that is closed when that or Services is out of date. It never waits.
func (s *Set) Health() (map[string]Health, <-chan struct{}) {
	now := s.summary.Load()
	return now.health, now.changed
}

// Services returns the running services as configured. It never waits.
func (s *Set) Services() []spec.Service { return s.summary.Load().services }

func (s *Set) publish() {
	next := &summary{health: map[string]Health{}, services: s.wanted, changed: make(chan struct{})}
	for _, v := range s.services {
		next.health[v.Name] = v.summarize()
	}
	if old := s.summary.Load(); !maps.Equal(old.health, next.health) || !reflect.DeepEqual(old.services, next.services) {
		s.summary.Store(next)
		close(old.changed)
	}
}
