package daemon

import (
	"fmt"

	systemd "github.com/coreos/go-systemd/v22/daemon"
)

// What a service manager is told; see sd_notify(3).
const (
	ready    = systemd.SdNotifyReady
	stopping = systemd.SdNotifyStopping
)

// notify does nothing without a NOTIFY_SOCKET.
func (d *daemon) notify(state string) {
	if _, err := systemd.SdNotify(false, state); err != nil {
		d.Log.Warn("could not notify the service manager", "error", err)
	}
}

// notifyReloading must be followed by ready.
func (d *daemon) notifyReloading() {
	d.notify(fmt.Sprintf("%s\n%s", systemd.SdNotifyReloading, systemd.SdNotifyMonotonicUsec()))
}
