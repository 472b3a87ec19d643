package instance

import (
	"fmt"
	"os"
	"path/filepath"
)

// LockState is a Lock on its way to another process, with its descriptor.
type LockState struct {
	Dir   string `json:"dir"`
	Owned int    `json:"owned"`
}

// Export describes l, which keeps the descriptor.
func (l *Lock) Export() (state LockState, fd int) {
	return LockState{Dir: l.Dir, Owned: l.owned}, int(l.file.Fd())
}

// Adopt shares another process's lock.
func Adopt(state LockState, fd int) *Lock {
	return &Lock{Dir: state.Dir, owned: state.Owned, file: os.NewFile(uintptr(fd), filepath.Join(state.Dir, lockName))}
}

// Sign names this process as the holder.
func (l *Lock) Sign() error {
	if err := l.file.Truncate(0); err != nil {
		return err
	}
	_, err := l.file.WriteAt(fmt.Appendf(nil, "%d %d\n", os.Getpid(), l.owned), 0)
	return err
}
