package node

import (
	"fmt"

	"weir/internal/netlab"
)

// Upgrade runs "weir upgrade", and follows the daemon to its new process.
func (n *Node) Upgrade(flags ...string) error {
	if _, err := n.Run(append([]string{"upgrade"}, flags...)...); err != nil {
		return err
	}
	return n.Follow()
}

// Follow waits for the daemon's process to end in an upgrade, and finds the next.
func (n *Node) Follow() error {
	if err := n.Wait(); err != nil {
		return fmt.Errorf("the old process ended with %w", err)
	}
	n.client.CloseIdleConnections()
	status, err := Ask[struct{ PID int }](n, "status")
	if err != nil {
		return err
	}
	next, err := netlab.Adopt(status.PID)
	if err == nil {
		n.Process = next
	}
	return err
}
