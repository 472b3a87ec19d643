// Package text handles what people write: files as their editors save them,
// complaints that name a line, and strings that must be safe on a terminal.
package text

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"unicode/utf16"
)

// ReadFile reads a file of at most limit bytes, which is a whole number of MiB.
func ReadFile(path string, limit int) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	var buf bytes.Buffer
	if info, err := f.Stat(); err == nil {
		buf.Grow(int(min(info.Size(), int64(limit))) + bytes.MinRead)
	}
	if _, err := buf.ReadFrom(io.LimitReader(f, int64(limit)+1)); err != nil {
		return nil, err
	}
	if buf.Len() > limit {
		return nil, fmt.Errorf("%s is larger than %d MiB", path, limit>>20)
	}
	return buf.Bytes(), nil
}

type byteOrder interface {
	binary.ByteOrder
	binary.AppendByteOrder
}

// Encoding is the way in which a file was saved. The zero value is UTF-8.
type Encoding struct {
	mark  string    // the byte-order mark
	utf16 byteOrder // nil for UTF-8
}

func detect(raw []byte) Encoding {
	for _, e := range []Encoding{{"\xef\xbb\xbf", nil}, {"\xff\xfe", binary.LittleEndian}, {"\xfe\xff", binary.BigEndian}} {
		if bytes.HasPrefix(raw, []byte(e.mark)) {
			return e
		}
	}
	// Both formats start with ASCII, so a zero byte gives unmarked UTF-16 away.
	switch {
	case len(raw) < 2:
	case raw[0] != 0 && raw[1] == 0:
		return Encoding{utf16: binary.LittleEndian}
	case raw[0] == 0 && raw[1] != 0:
		return Encoding{utf16: binary.BigEndian}
	}
	return Encoding{}
}

// Decode removes a byte-order mark and converts UTF-16. Other bytes pass
// through, valid UTF-8 or not.
func Decode(raw []byte) (string, Encoding, error) {
	e := detect(raw)
	raw = raw[len(e.mark):]
	if e.utf16 == nil {
		return string(raw), e, nil
	}
	if len(raw)%2 != 0 {
		return "", e, errors.New("the file starts as UTF-16 but has an odd number of bytes; save it as UTF-8")
	}
	units := make([]uint16, 0, len(raw)/2)
	for pair := range slices.Chunk(raw, 2) {
		units = append(units, e.utf16.Uint16(pair))
	}
	return string(utf16.Decode(units)), e, nil
}

// Encode undoes Decode.
func (e Encoding) Encode(s string) []byte {
	raw := []byte(e.mark)
	if e.utf16 == nil {
		return append(raw, s...)
	}
	for _, unit := range utf16.Encode([]rune(s)) {
		raw = e.utf16.AppendUint16(raw, unit)
	}
	return raw
}
