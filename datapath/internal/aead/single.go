package aead

import (
	"crypto/cipher"
	"encoding/binary"
	"reflect"

	"golang.org/x/crypto/chacha20poly1305"
)

// single does one job at a time with x/crypto.
//
// x/crypto allocates a cipher for each key, and that cipher is nothing but the
// key. So single makes one and overwrites it. Should a later x/crypto keep
// anything else there, key stays nil and every job allocates.
type single struct {
	cipher cipher.AEAD
	key    *[32]byte // inside cipher
	nonce  [chacha20poly1305.NonceSize]byte
}

func (s *single) seal(jobs []Job) {
	for i := range jobs {
		j := &jobs[i]
		s.load(j)
		s.cipher.Seal(j.Data[:0], s.nonce[:], j.Data[:len(j.Data)-TagSize], nil)
	}
}

func (s *single) open(jobs []Job) {
	for i := range jobs {
		j := &jobs[i]
		s.load(j)
		_, err := s.cipher.Open(j.Data[:0], s.nonce[:], j.Data, nil)
		j.OK = err == nil
	}
}

func (s *single) load(j *Job) {
	binary.LittleEndian.PutUint64(s.nonce[4:], j.Counter)
	if s.key != nil {
		*s.key = *j.Key
		return
	}
	c, err := chacha20poly1305.New(j.Key[:])
	if err != nil {
		panic(err) // every 32-byte key is valid
	}
	s.cipher, s.key = c, keyInside(c, j.Key)
}

// keyInside returns c's copy of key, or nil unless that is all c holds.
func keyInside(c cipher.AEAD, key *[32]byte) *[32]byte {
	v := reflect.ValueOf(c)
	if v.Kind() != reflect.Pointer {
		return nil
	}
	t := v.Type().Elem()
	if t.Kind() != reflect.Struct || t.NumField() != 1 || t.Field(0).Type != reflect.TypeFor[[32]byte]() {
		return nil
	}
	if inside := (*[32]byte)(v.UnsafePointer()); *inside == *key {
		return inside
	}
	return nil
}
