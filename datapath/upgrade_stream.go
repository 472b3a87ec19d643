package datapath

import (
	"errors"
	"io"
	"sync"

	"weir/datapath/internal/engine"
	"weir/datapath/internal/queue"
	"weir/datapath/internal/tunnel"
	"weir/internal/drop"
	"weir/internal/handover"
	"weir/internal/spec"
)

// streamBytes bounds what one worker has waiting for its successor.
const streamBytes = 64 << 20

// stream takes a worker's packets to the same worker of the next process. It
// is a tunnel.Successor.
type stream struct {
	w       *worker
	gone    []bool // by bucket
	packets uint64

	conn *handover.Conn
	wake chan struct{}
	done chan error

	mu      sync.Mutex
	records []packetRecord
	data    []byte
}

// openStream also returns the other end.
func openStream(w *worker, buckets int) (*stream, int, error) {
	conn, other, err := handover.Pair()
	if err != nil {
		return nil, -1, err
	}
	conn.Timeout = stepTimeout
	s := &stream{w: w, gone: make([]bool, buckets), conn: conn, wake: make(chan struct{}, 1), done: make(chan error, 1)}
	go func() { s.done <- s.pump() }()
	return s, other, nil
}

func (s *stream) Has(bucket uint16) bool { return s.gone[bucket] }

func (s *stream) Forward(kind engine.Kind, socket uint32, p *engine.Packet) {
	packets := packetsIn(kind, p)
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.data)+len(s.records)*64+len(p.Data) > streamBytes {
		s.w.drops[drop.HandoffFull] += packets
		return
	}
	s.packets += packets
	s.data = append(s.data, p.Data...)
	s.records = append(s.records, packetRecord{
		remote: p.Remote, local: p.Local, size: uint32(len(p.Data)), segment: uint32(p.Segment),
		socket: socket, tun: kind == engine.TUN, tos: p.TOS,
	})
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// packetsIn counts the packets of a train, or those that a read from a TUN stands for.
func packetsIn(kind engine.Kind, p *engine.Packet) uint64 {
	if kind == engine.TUN {
		return uint64(tunnel.PacketsIn(p))
	}
	return uint64(p.Count())
}

func (s *stream) pump() error {
	defer s.conn.Close()
	var records []packetRecord
	var data, body []byte
	for range s.wake {
		s.mu.Lock()
		records, s.records, data, s.data = s.records, records[:0], s.data, data[:0]
		s.mu.Unlock()
		body = handover.Append(handover.Append(body[:0], records), data)
		if err := s.conn.Send("packets", body); err != nil {
			return err
		}
	}
	return nil
}

// finish sends what is left. The worker must have let go of s.
func (s *stream) finish() error {
	close(s.wake)
	return <-s.done
}

// takeStream handles the packets of w's predecessor until there are no more.
func (w *worker) takeStream(conn *handover.Conn) error {
	defer conn.Close()
	for {
		body, _, err := conn.Receive("packets")
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		s := handover.Sections{Rest: body}
		records, data := handover.Take[packetRecord](&s), handover.Take[byte](&s)
		w.call(func(w *worker) {
			for _, r := range records {
				from, sockets := queue.Origin{Kind: engine.Listener, Socket: r.socket}, spec.MaxListeners
				if r.tun {
					from.Kind, sockets = engine.TUN, len(w.tuns)
				}
				if int(r.size) > len(data) || r.segment == 0 && r.size > 0 || int(r.socket) >= sockets {
					s.Err = handover.ErrDamaged
					return
				}
				w.dispatch(from, &engine.Packet{Data: data[:r.size:r.size], Segment: int(r.segment), Remote: r.remote, Local: r.local, TOS: r.tos})
				data = data[r.size:]
			}
		})
		if s.Err != nil {
			return s.Err
		}
	}
}
