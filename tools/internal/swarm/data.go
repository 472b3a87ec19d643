package swarm

import (
	"encoding/binary"

	"golang.zx2c4.com/wireguard/device"
)

// Seal appends to dst the next data message of peer i, which must be live. It
// pads packet to a multiple of 16 bytes. An empty packet makes a keepalive.
func (s *Swarm) Seal(dst []byte, i int, packet []byte) []byte {
	p := &s.peers[i]
	dst = binary.LittleEndian.AppendUint32(dst, device.MessageTransportType)
	dst = binary.LittleEndian.AppendUint32(dst, p.remote)
	dst = binary.LittleEndian.AppendUint64(dst, p.counter)
	body := len(dst)
	dst = append(dst, packet...)
	dst = append(dst, make([]byte, -len(packet)&(device.PaddingMultiple-1))...)
	dst = aead(p.send).Seal(dst[:body], nonce(p.counter), dst[body:], nil)
	p.counter++
	return dst
}

func (p *peer) open(msg []byte) (counter uint64, packet []byte, err error) {
	if !p.live {
		return 0, nil, ErrUnexpected
	}
	counter, body := binary.LittleEndian.Uint64(msg[8:]), msg[device.MessageTransportHeaderSize:]
	packet, err = aead(p.recv).Open(body[:0], nonce(counter), body, nil)
	if err != nil {
		return 0, nil, ErrForged
	}
	return counter, packet, nil
}
