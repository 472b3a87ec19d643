package handover

import (
	"encoding/binary"
	"errors"
	"unsafe"
)

// Bulk state travels as sections: a count, a record size, then the records as
// they lie in memory. A record is a struct of fixed-size integers and arrays
// of them, with explicit padding; weir runs on little-endian machines only.

// Append adds a section to body.
func Append[T any](body []byte, records []T) []byte {
	size := int(unsafe.Sizeof(*new(T)))
	body = binary.LittleEndian.AppendUint32(body, uint32(len(records)))
	body = binary.LittleEndian.AppendUint32(body, uint32(size))
	return append(body, bytesOf(records)...)
}

func bytesOf[T any](records []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(records))), len(records)*int(unsafe.Sizeof(*new(T))))
}

// Sections reads a body. After the first fault it yields nothing.
type Sections struct {
	Rest []byte
	Err  error
}

// ErrDamaged is the fault of a body that makes no sense.
var ErrDamaged = errors.New("the handed-over state is damaged")

// Take reads the next section. Fields that the writer did not know are zero,
// and a section that it did not know is empty.
func Take[T any](s *Sections) []T {
	if s.Err != nil || len(s.Rest) == 0 {
		return nil
	}
	if len(s.Rest) < 8 {
		s.Err = ErrDamaged
		return nil
	}
	count, size, data := int(binary.LittleEndian.Uint32(s.Rest)), int(binary.LittleEndian.Uint32(s.Rest[4:])), s.Rest[8:]
	if size == 0 || count > len(data)/size {
		s.Err = ErrDamaged
		return nil
	}
	s.Rest = data[count*size:]
	records := make([]T, count)
	if size == int(unsafe.Sizeof(*new(T))) {
		copy(bytesOf(records), data)
		return records
	}
	for i := range records {
		copy(bytesOf(records[i:i+1]), data[i*size:][:size])
	}
	return records
}
