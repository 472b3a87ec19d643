package numbered

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
)

// patience is how long a flow waits for a reply before it gives up.
const patience = 10 * time.Second

// Report accounts for datagrams.
type Report struct {
	Sent, Lost, Duplicated, Reordered int
	Damaged                           int // or meant for another flow
	Rerouted                          int // times that the Path changed
}

// Add adds other to r.
func (r *Report) Add(other Report) {
	r.Sent += other.Sent
	r.Lost += other.Lost
	r.Duplicated += other.Duplicated
	r.Reordered += other.Reordered
	r.Damaged += other.Damaged
	r.Rerouted += other.Rerouted
}

// Err is nil if every datagram came back once, whole, in order and by one path.
func (r Report) Err() error {
	if r == (Report{Sent: r.Sent}) {
		return nil
	}
	return fmt.Errorf("of %d datagrams, %d were lost, %d duplicated, %d reordered and %d damaged; %d changed path",
		r.Sent, r.Lost, r.Duplicated, r.Reordered, r.Damaged, r.Rerouted)
}

// Shape says what a flow sends.
type Shape struct {
	Size   int // of a datagram; at least MinSize
	Window int // the most datagrams in flight; at least Train
	Train  int // datagrams in one send; default 1
}

// Flow is one client. Only Answered may be called while it runs.
type Flow struct {
	Shape
	Conn *net.UDPConn
	Path Path // of the last reply

	id       uint64
	next     uint64
	highest  uint64
	inFlight map[uint64]bool
	answered atomic.Int64
}

// NewFlow makes a flow of a connected socket.
func NewFlow(conn *net.UDPConn, shape Shape) *Flow {
	Enlarge(conn)
	return &Flow{Shape: shape, Conn: conn, id: rand.Uint64(), inFlight: map[uint64]bool{}}
}

// Client is the flow's own address.
func (f *Flow) Client() netip.AddrPort { return f.Conn.LocalAddr().(*net.UDPAddr).AddrPort() }

// Answered is the number of replies so far.
func (f *Flow) Answered() int { return int(f.answered.Load()) }

// Exchange sends count datagrams, rounded up to whole trains, and waits for
// the replies.
func (f *Flow) Exchange(count int) Report {
	return f.run(func(sent int) bool { return sent < count })
}

// Run sends until ctx ends, and waits for the replies.
func (f *Flow) Run(ctx context.Context) Report {
	return f.run(func(int) bool { return ctx.Err() == nil })
}

func (f *Flow) run(more func(sent int) bool) (r Report) {
	train := max(f.Train, 1)
	out, in, want := make([]byte, train*f.Size), make([]byte, f.Size+1), make([]byte, f.Size)
	var control []byte
	if train > 1 {
		control = Segment(f.Size)
	}
	// Any error, such as a timeout or a refused port, ends the run.
	var err error
	for err == nil {
		if len(f.inFlight)+train <= f.Window && more(r.Sent) {
			for i := range train {
				f.fill(out[i*f.Size:][:f.Size], f.next)
				f.avoidZeroChecksum(out[i*f.Size:][:f.Size])
				f.inFlight[f.next] = true
				f.next++
			}
			r.Sent += train
			_, _, err = f.Conn.WriteMsgUDP(out, control, nil)
			continue
		}
		if len(f.inFlight) == 0 {
			break
		}
		_ = f.Conn.SetReadDeadline(time.Now().Add(patience))
		var n int
		if n, err = f.Conn.Read(in); err == nil {
			f.check(in[:n], want, &r)
		}
	}
	r.Lost = len(f.inFlight)
	clear(f.inFlight)
	return r
}

func (f *Flow) fill(datagram []byte, number uint64) {
	binary.BigEndian.PutUint64(datagram, f.id)
	binary.BigEndian.PutUint64(datagram[numberAt:], number)
	state := f.id ^ number
	for i := MinSize; i < len(datagram); i++ {
		state = state*6364136223846793005 + 1
		datagram[i] = byte(state >> 56)
	}
}

// avoidZeroChecksum changes a spare byte of the one datagram in 65,536 whose
// checksum comes to zero. wireguard-go sends that as 0 and not as 0xffff, and
// the loss, which IPv6 demands, would be blamed on whatever is being tested.
func (f *Flow) avoidZeroChecksum(datagram []byte) {
	const udpHeader, udpProtocol = 8, 17
	from, to := f.Client(), f.Conn.RemoteAddr().(*net.UDPAddr).AddrPort()
	if from.Addr().Is4() {
		return
	}
	datagram[pathAt] = 0
	src, dst := from.Addr().As16(), to.Addr().As16()
	sum := udpProtocol + 2*(udpHeader+len(datagram)) + int(from.Port()) + int(to.Port())
	for _, part := range [][]byte{src[:], dst[:], datagram} {
		for i, b := range part {
			sum += int(b) << (8 * (1 - i%2))
		}
	}
	if sum%0xffff == 0 {
		datagram[pathAt] = 1
	}
}

func (f *Flow) check(reply, want []byte, r *Report) {
	if len(reply) != f.Size {
		r.Damaged++
		return
	}
	number, path := binary.BigEndian.Uint64(reply[numberAt:]), pathOf(reply)
	f.fill(want, number)
	path.put(want)
	switch {
	case !bytes.Equal(reply, want):
		r.Damaged++
		return
	case !f.inFlight[number]:
		r.Duplicated++
		return
	case number < f.highest:
		r.Reordered++
	}
	if f.Path != (Path{}) && path != f.Path {
		r.Rerouted++
	}
	f.Path, f.highest = path, max(f.highest, number)
	delete(f.inFlight, number)
	f.answered.Add(1)
}

// Start runs flows in the background. stop ends them and sums their reports;
// it may be called again.
func Start(ctx context.Context, flows ...*Flow) (stop func() Report) {
	ctx, cancel := context.WithCancel(ctx)
	reports := make([]Report, len(flows))
	var running sync.WaitGroup
	for i, f := range flows {
		running.Go(func() { reports[i] = f.Run(ctx) })
	}
	return func() (sum Report) {
		cancel()
		running.Wait()
		for _, r := range reports {
			sum.Add(r)
		}
		return sum
	}
}
