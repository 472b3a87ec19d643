// Package meter observes the device under test from outside.
package meter

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime is the time that processes have run, over all their threads. It
// includes the soft interrupts that ran on those threads.
func CPUTime(pids ...int) (total time.Duration, err error) {
	const schedulerClock = 2
	for _, pid := range pids {
		var ts unix.Timespec
		if err := unix.ClockGettime(int32(^pid<<3|schedulerClock), &ts); err != nil {
			return 0, fmt.Errorf("read the CPU time of process %d: %w", pid, err)
		}
		total += time.Duration(ts.Nano())
	}
	return total, nil
}

// IdleTime is the time that cpus have been idle, in steps of 10 ms.
func IdleTime(cpus []int) (total time.Duration, err error) {
	const idle, iowait = 3, 4
	for _, cpu := range cpus {
		ticks, err := numbers("/proc/stat", fmt.Sprintf("cpu%d ", cpu))
		if err != nil {
			return 0, err
		}
		total += time.Duration(ticks[idle]+ticks[iowait]) * 10 * time.Millisecond
	}
	return total, nil
}

// Named finds the processes and kernel threads whose whole name fits a pattern
// of [filepath.Match].
func Named(pattern string) []int {
	return slices.DeleteFunc(ids("/proc"), func(pid int) bool {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)) // it may have ended
		ok, _ := filepath.Match(pattern, strings.TrimSpace(string(name)))
		return !ok
	})
}

// Family is pid and its children.
func Family(pid int) []int {
	return slices.DeleteFunc(ids("/proc"), func(other int) bool {
		parent, err := numbers(fmt.Sprintf("/proc/%d/status", other), "PPid:")
		return other != pid && (err != nil || int(parent[0]) != pid)
	})
}

// Pin confines every thread of a process to cpus.
func Pin(pid int, cpus ...int) error {
	var set unix.CPUSet
	for _, cpu := range cpus {
		set.Set(cpu)
	}
	for _, tid := range threads(pid) {
		if err := unix.SchedSetaffinity(tid, &set); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("pin process %d to CPUs %v: %w", pid, cpus, err)
		}
	}
	return nil
}

func threads(pid int) []int { return ids(fmt.Sprintf("/proc/%d/task", pid)) }

// ids lists the entries of dir whose names are numbers.
func ids(dir string) (found []int) {
	entries, _ := os.ReadDir(dir) // a process that has ended has none
	for _, e := range entries {
		if id, err := strconv.Atoi(e.Name()); err == nil {
			found = append(found, id)
		}
	}
	return found
}

// numbers gives those on the first line of a file that starts with prefix and
// has any.
func numbers(path, prefix string) ([]float64, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(string(text)) {
		if rest, ok := strings.CutPrefix(strings.TrimSpace(line), prefix); ok {
			if found := numbersIn(rest); len(found) > 0 {
				return found, nil
			}
		}
	}
	return nil, fmt.Errorf("%s has no line %q", path, prefix)
}

func numbersIn(line string) (found []float64) {
	for field := range strings.FieldsSeq(line) {
		if v, err := strconv.ParseFloat(field, 64); err == nil {
			found = append(found, v)
		}
	}
	return found
}
