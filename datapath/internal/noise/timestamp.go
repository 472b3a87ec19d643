package noise

import (
	"bytes"
	"encoding/binary"
	"time"
)

// Timestamp is a TAI64N label. The zero value precedes every real one.
type Timestamp [12]byte

const (
	taiEpoch = 1<<62 + 10 // the label of 1970-01-01 00:00:00 UTC
	// Finer time would tell an observer too much about our clock.
	timestampGrain = 1 << 24 // nanoseconds
)

// TimestampAt returns the label of a wall-clock time, rounded down to 16.8 ms.
func TimestampAt(t time.Time) (ts Timestamp) {
	binary.BigEndian.PutUint64(ts[:], uint64(taiEpoch+t.Unix()))
	binary.BigEndian.PutUint32(ts[8:], uint32(t.Nanosecond()&^(timestampGrain-1)))
	return ts
}

// After reports whether ts is later than other.
func (ts Timestamp) After(other Timestamp) bool { return bytes.Compare(ts[:], other[:]) > 0 }
