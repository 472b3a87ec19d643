// Package state keeps what an operator has ordered, such as drains, across
// restarts. It is one JSON file of tables, each of which maps keys to records:
//
//	{"version": 1, "tables": {"backend_drains": {"dns/192.0.2.2:53": {...}}}}
//
// A later weir may add members, tables and fields under the same version, so
// whatever this one does not know is written back as it was.
package state

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/text"
)

const (
	version      = 1
	fileName     = "state.json"
	maxSize      = 16 << 20
	lockPatience = 10 * time.Second
)

// Store is the saved state in one directory, which the first write makes. It
// holds nothing in memory, so goroutines and processes may share the file.
type Store struct{ dir string }

// Open fails if there is a file in dir that this weir cannot use.
func Open(dir string) (*Store, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	s := &Store{dir}
	_, err = s.read()
	return s, err
}

// Path is that of the file, which may not exist yet.
func (s *Store) Path() string { return filepath.Join(s.dir, fileName) }

// object is a JSON object whose members stay as they were written.
type object map[string]json.RawMessage

type document struct {
	members object
	tables  object
}

func (s *Store) damaged(cause error) error {
	return fmt.Errorf("the saved state in %s is damaged: %w; repair the file, or move it away to start without its drains, pins and blocks", s.Path(), cause)
}

func (s *Store) read() (*document, error) {
	raw, err := text.ReadFile(s.Path(), maxSize)
	if errors.Is(err, fs.ErrNotExist) {
		raw = fmt.Appendf(nil, `{"version": %d}`, version)
	} else if err != nil {
		return nil, fmt.Errorf("read the saved state: %w; --state-dir chooses another place", err)
	}
	d := &document{}
	if err := json.Unmarshal(raw, &d.members); err != nil {
		return nil, s.damaged(err)
	}
	var found int
	if json.Unmarshal(d.members["version"], &found) != nil || found < 1 {
		return nil, s.damaged(errors.New(`it needs a "version" that is a whole number from 1`))
	} else if found > version {
		return nil, fmt.Errorf("the saved state in %s has version %d, and this weir knows only version %d; run the newer weir, or move the file away", s.Path(), found, version)
	}
	if d.tables, err = d.members.child("tables"); err != nil {
		return nil, s.damaged(err)
	}
	return d, nil
}

// child returns a member that is an object, or an empty one if there is none.
func (o object) child(name string) (object, error) {
	var child object
	if raw, ok := o[name]; !ok {
		return object{}, nil
	} else if json.Unmarshal(raw, &child) != nil || child == nil {
		return nil, fmt.Errorf("%s is not an object", text.Quote(name))
	}
	return child, nil
}

func (o object) setChild(name string, child object) (err error) {
	o[name], err = json.Marshal(child)
	return err
}

// update replaces the file. Whoever reads it, even after a crash, sees all of
// the old content or all of the new.
func (s *Store) update(change func(tables object) error) error {
	dir, err := s.lock()
	if err != nil {
		return fmt.Errorf("save the state in %s: %w", s.dir, err)
	}
	defer dir.Close()
	d, err := s.read()
	if err != nil {
		return err
	}
	if err := change(d.tables); err != nil {
		return err
	}
	if err := s.write(d, dir); err != nil {
		return fmt.Errorf("save the state in %s: %w", s.dir, err)
	}
	return nil
}

// lock returns the directory, held until it is closed.
func (s *Store) lock() (*os.File, error) {
	if err := makeDir(s.dir, 0o700); err != nil {
		return nil, err
	}
	dir, err := os.Open(s.dir)
	if err != nil {
		return nil, err
	}
	for deadline := time.Now().Add(lockPatience); ; time.Sleep(2 * time.Millisecond) {
		err := unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return dir, nil
		} else if !errors.Is(err, unix.EWOULDBLOCK) || time.Now().After(deadline) {
			return nil, errors.Join(fmt.Errorf("lock the directory: %w", err), dir.Close())
		}
	}
}

// makeDir syncs each new directory's parent, or a power cut could lose it.
func makeDir(path string, mode fs.FileMode) error {
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := makeDir(filepath.Dir(path), 0o755); err != nil { // other instances may live beside ours
		return err
	}
	if err := os.Mkdir(path, mode); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	parent, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	return errors.Join(parent.Sync(), parent.Close())
}

func (s *Store) write(d *document, dir *os.File) error {
	if err := d.members.setChild("tables", d.tables); err != nil {
		return err
	}
	content, err := json.MarshalIndent(d.members, "", "  ")
	if err != nil {
		return err
	} else if len(content) >= maxSize {
		return fmt.Errorf("the file would be larger than %d MiB", maxSize>>20)
	}
	temporary := s.Path() + ".new" // one fixed name, so that crashes pile nothing up
	_ = os.Remove(temporary)
	f, err := os.OpenFile(temporary, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = f.Write(append(content, '\n'))
	if err = errors.Join(err, f.Sync(), f.Close()); err == nil {
		err = os.Rename(temporary, s.Path())
	}
	if err != nil {
		_ = os.Remove(temporary)
		return err
	}
	return dir.Sync()
}
