package instance

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Lock is a daemon's hold on its run directory. The kernel ends it with the
// process, so a killed daemon never keeps the next one out.
type Lock struct {
	Dir  string
	file *os.File
	// owned is how many directories, from Dir upwards, go with the lock. The
	// file records it, so the successor of a killed daemon removes them too.
	owned int
}

// Socket is the path of the control socket.
func (l *Lock) Socket() string { return filepath.Join(l.Dir, socketName) }

// Lock takes the first run directory that this user may write to.
func (i Instance) Lock() (l *Lock, err error) {
	for _, dir := range i.runDirs() {
		// A daemon that is just leaving may remove what we have made or opened.
		for range 10 {
			if l, err = i.lock(dir); !errors.Is(err, fs.ErrNotExist) {
				break
			}
		}
		if !errors.Is(err, fs.ErrPermission) && !errors.Is(err, unix.EROFS) {
			return l, err
		}
	}
	return nil, fmt.Errorf("%w; choose another place with --run-dir", err)
}

func (i Instance) lock(dir string) (_ *Lock, err error) {
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	l := &Lock{Dir: dir, owned: missingLevels(dir)}
	if i.runDir == "" {
		l.owned = 2 // NAME, and the directory that the instances share
	}
	if err := makeDir(dir); err != nil {
		return nil, fmt.Errorf("make the run directory: %w", err)
	}
	if !i.trusts(dir) {
		return nil, fmt.Errorf("%s is not private to this user: %w", filepath.Dir(dir), fs.ErrPermission)
	}
	if l.file, err = os.OpenFile(filepath.Join(dir, lockName), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600); err != nil {
		return nil, fmt.Errorf("lock the run directory: %w", err)
	}
	if err := l.acquire(i.Name); err != nil {
		_ = l.file.Close()
		return nil, err
	}
	return l, nil
}

func missingLevels(dir string) (n int) {
	for ; dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
			break
		}
		n++
	}
	return n
}

func makeDir(dir string) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o755); err != nil { //nolint:gosec // other users' instances may live beside ours
		return err
	}
	return os.MkdirAll(dir, 0o700)
}

func (l *Lock) acquire(name string) error {
	err := unix.Flock(int(l.file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	var pid, owned int
	_, _ = fmt.Fscan(l.file, &pid, &owned) // empty if new
	if errors.Is(err, unix.EWOULDBLOCK) {
		return fmt.Errorf("instance %q is already running as process %d, in %s; stop it, or choose another --instance", name, pid, l.Dir)
	} else if err != nil {
		return fmt.Errorf("lock %s: %w", l.file.Name(), err)
	}
	held, _ := l.file.Stat()
	if named, err := os.Stat(l.file.Name()); err != nil || !os.SameFile(held, named) {
		return fmt.Errorf("lock %s: %w", l.file.Name(), fs.ErrNotExist)
	}
	l.owned = max(l.owned, owned)
	return l.Sign()
}

// Release removes the lock, and the directories made for it if they are empty.
func (l *Lock) Release() {
	_ = os.Remove(l.file.Name())
	for dir, n := l.Dir, l.owned; n > 0 && unix.Rmdir(dir) == nil; n-- {
		dir = filepath.Dir(dir)
	}
	_ = l.file.Close()
}
