package instance

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const systemStateDir = "/var/lib/weir"

// StateDir is the default directory for the instance's saved state. A user who
// may not write to the system's gets one in their home. A read-only file
// system is no reason to move: it may hold state that must not be forgotten.
func (i Instance) StateDir() string {
	system := filepath.Join(systemStateDir, i.Name)
	base := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(base) {
		base = filepath.Join(os.Getenv("HOME"), ".local/state")
	}
	if own := filepath.Join(base, "weir", i.Name); forbidden(system) && filepath.IsAbs(own) && !forbidden(own) {
		return own
	}
	return system
}

// forbidden reports whether this user may neither write to dir nor make it.
func forbidden(dir string) bool {
	err := unix.Faccessat(unix.AT_FDCWD, dir, unix.W_OK|unix.X_OK, unix.AT_EACCESS)
	if errors.Is(err, fs.ErrNotExist) {
		return forbidden(filepath.Dir(dir))
	}
	return errors.Is(err, unix.EACCES)
}
