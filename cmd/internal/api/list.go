package api

import (
	"bufio"
	"encoding/json"
	"io"
	"iter"
)

// WriteList streams items as a JSON array with one element on each line.
// After an error the array stays open, so no reader takes a part for the whole.
func WriteList[T any](w io.Writer, items iter.Seq2[T, error]) error {
	out := bufio.NewWriterSize(w, 64<<10)
	before, after := "[\n", "[]\n"
	for item, err := range items {
		var line []byte
		if err == nil {
			line, err = json.Marshal(item)
		}
		if err == nil {
			_, _ = out.WriteString(before) // an error sticks
			_, err = out.Write(line)
		}
		if err != nil {
			_ = out.Flush()
			return err
		}
		before, after = ",\n", "\n]\n"
	}
	_, _ = out.WriteString(after)
	return out.Flush()
}

// readList decodes a JSON array an element at a time.
func readList[T any](r io.Reader, yield func(T) bool) error {
	in := json.NewDecoder(bufio.NewReaderSize(r, 64<<10))
	if _, err := in.Token(); err != nil {
		return err
	}
	for in.More() {
		var item T
		if err := in.Decode(&item); err != nil {
			return err
		}
		if !yield(item) {
			return nil
		}
	}
	_, err := in.Token()
	return err
}
