package daemon

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"time"

	"weir/anycast"
	"weir/cmd/internal/api"
	"weir/cmd/internal/config"
	"weir/cmd/internal/door"
	"weir/cmd/internal/health"
	"weir/cmd/internal/instance"
	"weir/cmd/internal/probe"
	"weir/internal/handover"
	"weir/internal/spec"
	"weir/steering"
)

// Predecessor is the process that has started this one to take its place.
type Predecessor struct {
	legacy
	conn  *handover.Conn
	files handover.Files
}

// FindPredecessor returns nil unless this process is part of an upgrade.
func FindPredecessor(b api.Build) (*Predecessor, error) {
	named, upgrading := os.LookupEnv(socketEnv)
	if !upgrading {
		return nil, nil //nolint:nilnil // most processes have none
	}
	fd, err := strconv.Atoi(named)
	if err != nil || fd < 0 {
		return nil, fmt.Errorf("%s is not a descriptor; only `weir upgrade` should set it", socketEnv)
	}
	_ = os.Unsetenv(socketEnv) // hooks must not see it
	p := &Predecessor{}
	if p.conn, err = handover.Open(fd); err != nil {
		return nil, err
	}
	if err := handover.SendJSON(p.conn, "hello", hello{PID: os.Getpid(), Version: b.Version, Commit: b.Commit, Go: b.Go}); err != nil {
		return nil, err
	}
	if p.legacy, p.files, err = handover.ReceiveJSON[legacy](p.conn, "daemon"); err == nil && p.Config == nil {
		err = handover.ErrDamaged
	}
	if err != nil {
		p.Fail(err)
		return nil, err
	}
	return p, nil
}

// Running is the predecessor's configuration, or nil if there is no predecessor.
func (p *Predecessor) Running() *config.Source {
	if p == nil {
		return nil
	}
	return p.Config
}

// Fail tells the predecessor, if there is one and it still listens, why this
// process gives up.
func (p *Predecessor) Fail(err error) {
	if p != nil && err != nil {
		p.conn.Fail(fmt.Errorf("the new process gave up: %w", err))
	}
}

// takePlace takes the run directory and makes the door.
func (d *daemon) takePlace() (err error) {
	p := d.From
	if p == nil {
		d.binary, d.door = ownBinary(), door.New(nil)
		d.lock, err = d.Instance.Lock()
		return err
	}
	sockets := map[string]int{}
	for name, file := range p.Sockets {
		sockets[name] = p.files.FD(file)
	}
	d.binary, d.door, d.lock = p.Binary, door.New(sockets), instance.Adopt(p.Lock, p.files.FD(p.LockFile))
	d.started, d.fallbacks = p.Started, p.Fallbacks
	if r := p.LastReload; r != nil {
		d.lastReload.Store(&api.LastReload{At: r.At, Error: r.Error})
	}
	return nil
}

// inheritKernel uses eBPF if and only if the predecessor does.
func (d *daemon) inheritKernel(c steering.Config) (err error) {
	if c.From, c.Files = d.From.Steering, &d.From.files; c.From == nil {
		return nil
	}
	if d.kernel, err = steering.Load(c); err != nil {
		return fmt.Errorf("load the BPF programs: %w", err)
	}
	d.undo = append(d.undo, d.closeKernel)
	return nil
}

func (a *announcer) checks() (all []spec.Check) {
	for i := range a.config.Prefixes {
		all = append(all, a.config.Prefixes[i].Checks...)
	}
	return all
}

// newAnycast starts from the predecessor's routes and verdicts, if there is one.
func (d *daemon) newAnycast(a *announcer, o anycast.Options) (*anycast.Node, error) {
	if d.From == nil {
		return anycast.New(a.config, o)
	}
	s, checks := d.From.Anycast, a.checks()
	if s == nil || len(s.Checks) != len(checks) {
		return nil, handover.ErrDamaged
	}
	a.evidence.checks = map[spec.Check]*health.Watch{}
	for i, c := range checks {
		if a.evidence.checks[c] == nil {
			a.evidence.checks[c] = d.monitor.Watch(c.Probe, probe.Target{Address: c.Address}, s.Checks[i], func() {})
		}
	}
	h := anycast.Handover{State: s.Node}
	for _, file := range s.Files {
		f := os.NewFile(uintptr(d.From.files.FD(file)), "speaker")
		defer f.Close()
		h.Files = append(h.Files, f)
	}
	return anycast.Adopt(a.config, o, h)
}

// takeOver moves the packets to this process.
func (d *daemon) takeOver() error {
	if d.From == nil {
		return nil
	}
	if d.kernel == nil {
		return d.node.TakeOver(func() error { return nil })
	}
	return d.node.TakeOver(d.kernel.Swap)
}

// awaitCommit returns nil once the node is ours. The predecessor kills us before
// it takes anything back, so if the socket ends, it has died.
func awaitCommit(conn *handover.Conn) error {
	err := conn.Send("serving", nil)
	if err == nil {
		_, _, err = conn.Receive("commit")
	}
	if otherEndClosed(err) {
		return nil
	}
	return err
}

// commit is the last step of a start. After it, the node is this process's to clean up.
func (d *daemon) commit(ctx context.Context) error {
	p := d.From
	if err := awaitCommit(p.conn); err != nil {
		return err
	}
	d.From = nil
	d.node.Commit()
	d.report("sign the lock", d.lock.Sign())
	d.tunnels.Resume(ctx)
	if d.kernel != nil {
		d.kernel.Commit()
	}
	// While it has copies of our descriptors, closing one would have no effect.
	p.conn.Timeout = 2 * leavePatience
	_, _, _ = p.conn.Receive("end")
	p.conn.Close()
	if p.Steering != nil && p.Steering.PinDir != "" {
		d.holdPins(p.Steering.PinDir)
	}
	p.legacy = legacy{}
	d.door.Open()
	settleMemory()
	return nil
}

// holdPins allows for a process whose descriptors are still being closed.
func (d *daemon) holdPins(dir string) {
	for range 100 {
		if release, err := holdDir(dir); err == nil {
			d.undo = append([]func(){release}, d.undo...)
			return
		}
		time.Sleep(5 * time.Millisecond)
	}
}
