package wgconf

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"weir/cmd/internal/text"
)

// Stored is a Document that can be written back to where it was read.
type Stored struct {
	*Document
	target   string // with symbolic links followed
	info     fs.FileInfo
	original []byte
}

// Open reads the file at path for editing.
func Open(path string) (s *Stored, err error) {
	s = &Stored{}
	if s.target, err = filepath.EvalSymlinks(path); err != nil {
		return nil, err
	}
	if s.info, err = os.Stat(s.target); err != nil {
		return nil, err
	}
	if !s.info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file", path)
	}
	if s.original, err = text.ReadFile(s.target, MaxFileSize); err != nil {
		return nil, err
	}
	if s.Document, err = ParseDocument(path, s.original); err != nil {
		return nil, err
	}
	return s, nil
}

// Save replaces the file with content, unless that is what Open read. Whoever
// reads the file, even after a crash, sees all of the old or all of the new.
func (s *Stored) Save(content []byte) (changed bool, err error) {
	if bytes.Equal(content, s.original) {
		return false, nil
	}
	return true, s.replace(content)
}

// Revert undoes Save.
func (s *Stored) Revert() error { return s.replace(s.original) }

func (s *Stored) replace(content []byte) error {
	if len(content) > MaxFileSize {
		return fmt.Errorf("%s would be larger than %d MiB", s.target, MaxFileSize>>20)
	}
	// One fixed name, so that crashes cannot pile up copies of the keys.
	dir, name := filepath.Split(s.target)
	temporary := filepath.Join(dir, "."+name+".weir-new")
	_ = os.Remove(temporary)
	written, err := s.write(temporary, content)
	if err == nil {
		err = s.untouched()
	}
	if err == nil {
		err = os.Rename(temporary, s.target)
	}
	if err != nil {
		_ = os.Remove(temporary)
		if errors.Is(err, unix.EBUSY) {
			err = errors.New("it is a mount point; mount its directory instead")
		}
		return fmt.Errorf("write %s: %w", s.target, err)
	}
	s.info = written
	d, err := os.Open(filepath.Dir(s.target))
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

func (s *Stored) untouched() error {
	now, err := os.Stat(s.target)
	if err == nil && (!os.SameFile(now, s.info) || now.Size() != s.info.Size() || !now.ModTime().Equal(s.info.ModTime())) {
		return errors.New("another program has just changed it; try again")
	}
	return err
}

// write makes a file with the owner, mode and attributes of the target.
func (s *Stored) write(path string, content []byte) (fs.FileInfo, error) {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	owner := s.info.Sys().(*syscall.Stat_t)
	if err := f.Chown(int(owner.Uid), int(owner.Gid)); err != nil {
		return nil, fmt.Errorf("keep its owner: %w", err)
	}
	copyAttributes(s.target, f)
	if err := f.Chmod(s.info.Mode()); err != nil {
		return nil, err
	}
	if _, err := f.Write(content); err != nil {
		return nil, err
	}
	if err := f.Sync(); err != nil {
		return nil, err
	}
	return f.Stat()
}

// copyAttributes carries access lists and security labels over, as far as the
// file system and our privileges allow.
func copyAttributes(from string, to *os.File) {
	buf := make([]byte, 64<<10) // the kernel's limit on both the list and a value
	n, err := unix.Listxattr(from, buf)
	if err != nil {
		return
	}
	for name := range strings.SplitSeq(string(buf[:n]), "\x00") {
		if n, err := unix.Getxattr(from, name, buf); err == nil {
			_ = unix.Fsetxattr(int(to.Fd()), name, buf[:n], 0)
		}
	}
}
