package datapath

import (
	"crypto/rand"
	"encoding/binary"
	"errors"
	"time"

	"weir/datapath/internal/noise"
	"weir/internal/spec"
)

// Knock starts a WireGuard handshake that only tests whether a server is
// there. It returns the initiation to send, and a function that recognises the
// server's response, or the cookie reply that a server under load sends.
func Knock(private, server, preshared spec.Key) (initiation []byte, answers func(reply []byte) bool, err error) {
	var (
		index     [4]byte
		ephemeral noise.Key
		msg       noise.Initiation
		cookies   noise.Holder
	)
	_, _ = rand.Read(index[:]) // never fails
	_, _ = rand.Read(ephemeral[:])
	id := noise.NewIdentity(&private)
	secret, ok := id.Secret(&server)
	if !ok {
		return nil, nil, errors.New("no handshake is possible with that public key")
	}
	pending, _ := id.Initiate(&msg, binary.LittleEndian.Uint32(index[:]), &server, &secret, noise.TimestampAt(time.Now()), &ephemeral)
	cookies.Stamp(0, msg[:])
	return msg[:], func(reply []byte) bool {
		switch kind, receiver := noise.Classify(reply); {
		case receiver != msg.Sender():
		case kind == noise.TypeCookieReply:
			return cookies.Accept(0, &server, (*noise.CookieReply)(reply))
		case kind == noise.TypeResponse && id.CheckMAC1(reply):
			_, ok := pending.Finish(id, (*noise.Response)(reply), &preshared)
			return ok
		}
		return false
	}, nil
}
