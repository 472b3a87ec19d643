package swarm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"time"
)

const (
	// Window is the number of handshakes that Connect has under way. It is below
	// the queue length at which a gateway starts to ask for cookies.
	Window = 64

	retryAfter  = time.Second
	maxAttempts = 20
)

// Connect makes every peer shake hands through conn, which is connected to the
// gateway, and confirms each new key with a keepalive. It answers cookie
// replies, repeats lost initiations and discards any data that arrives.
func (s *Swarm) Connect(ctx context.Context, conn net.Conn) error {
	c := connector{swarm: s, conn: conn, waiting: make(map[int]attempt, Window)}
	buf := make([]byte, 1<<16)
	for next := 0; next < s.Len() || len(c.waiting) > 0; {
		if err := ctx.Err(); err != nil {
			return fmt.Errorf("%d of %d peers connected: %w", next-len(c.waiting), s.Len(), err)
		}
		for ; next < s.Len() && len(c.waiting) < Window; next++ {
			if err := c.initiate(next); err != nil {
				return err
			}
		}
		if err := errors.Join(c.receive(buf), c.retry()); err != nil {
			return err
		}
	}
	return conn.SetReadDeadline(time.Time{})
}

type connector struct {
	swarm   *Swarm
	conn    net.Conn
	waiting map[int]attempt // by peer
}

type attempt struct {
	count int
	at    time.Time
}

func (c *connector) initiate(peer int) error {
	a := attempt{count: c.waiting[peer].count + 1, at: time.Now()}
	if a.count > maxAttempts {
		return fmt.Errorf("peer %d: no response to %d initiations", peer, maxAttempts)
	}
	c.waiting[peer] = a
	return c.send(c.swarm.Initiation(nil, peer, a.at))
}

func (c *connector) send(msg []byte) error {
	if _, err := c.conn.Write(msg); err != nil && !errors.Is(err, syscall.ECONNREFUSED) {
		return fmt.Errorf("send to the gateway: %w", err)
	}
	return nil
}

func (c *connector) receive(buf []byte) error {
	if err := c.conn.SetReadDeadline(time.Now().Add(retryAfter / 4)); err != nil {
		return fmt.Errorf("wait for the gateway: %w", err)
	}
	n, err := c.conn.Read(buf)
	if errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, syscall.ECONNREFUSED) {
		return nil
	}
	if err != nil {
		return fmt.Errorf("receive from the gateway: %w", err)
	}
	// A cookie waits for the timed retry, as a gateway under load limits the
	// handshakes of each source address.
	if m, err := c.swarm.Receive(buf[:n]); err == nil && m.Kind == Response {
		delete(c.waiting, m.Peer)
		return c.send(c.swarm.Seal(nil, m.Peer, nil))
	}
	return nil
}

func (c *connector) retry() error {
	now := time.Now()
	for peer, a := range c.waiting {
		if now.Sub(a.at) < retryAfter {
			continue
		}
		if err := c.initiate(peer); err != nil {
			return err
		}
	}
	return nil
}
