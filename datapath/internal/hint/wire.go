package hint

import "encoding/binary"

// Each function here takes one datagram, and returns a part of it or nil.

// WireGuard's message types.
const (
	wgInitiation = 1 + iota
	wgResponse
	wgCookie
	WireGuardData
)

func wireGuardType(d []byte) uint32 {
	if len(d) < 32 {
		return 0
	}
	switch t := binary.LittleEndian.Uint32(d); {
	case t == WireGuardData, t == wgInitiation && len(d) == 148, t == wgResponse && len(d) == 92, t == wgCookie && len(d) == 64:
		return t
	}
	return 0
}

// WireGuardSender is the index that the sender of a handshake message chose.
func WireGuardSender(d []byte) []byte {
	if t := wireGuardType(d); t == wgInitiation || t == wgResponse {
		return d[4:8]
	}
	return nil
}

// WireGuardReceiver is the index that the receiver of a message chose earlier.
func WireGuardReceiver(d []byte) []byte {
	switch wireGuardType(d) {
	case WireGuardData, wgCookie:
		return d[4:8]
	case wgResponse:
		return d[8:12]
	}
	return nil
}

// The lengths of connection ID that are followed. Shorter ones would be shared by chance.
const (
	MinCID = 4
	MaxCID = 20
)

// QUICLong is the bit of a first byte that marks a long header (RFC 8999).
const QUICLong = 0x80

// QUICDestination returns a long header's destination connection ID. A short
// header does not say where its own ends, so id is all that may belong to it.
func QUICDestination(d []byte) (id []byte, long bool) {
	switch {
	case len(d) == 0:
		return nil, false
	case d[0]&QUICLong == 0:
		return d[1:min(len(d), 1+MaxCID)], false
	}
	return counted(d, 5), true
}

// QUICSource is the connection ID that the sender of a long header chose.
// Version negotiation has none: it repeats what the client sent.
func QUICSource(d []byte) []byte {
	if len(d) < 6 || d[0]&QUICLong == 0 || binary.BigEndian.Uint32(d[1:]) == 0 {
		return nil
	}
	return counted(d, 6+int(d[5]))
}

// counted returns the connection ID whose length is at d[at].
func counted(d []byte, at int) []byte {
	if at >= len(d) || d[at] < MinCID || d[at] > MaxCID || at+1+int(d[at]) > len(d) {
		return nil
	}
	return d[at+1:][:d[at]]
}

const (
	ikePort   = 500
	ikeHeader = 28
	// IKEMarker is the number of zero bytes before IKE on any other port (RFC 3948).
	IKEMarker = 4
)

// IKEMarked reports whether IKE on this port follows a marker, beside ESP.
func IKEMarked(port uint16) bool { return port != ikePort }

// IKESPIs returns the two SPIs of an IKE message. first means that it opens an
// exchange, so the responder has yet to choose one.
func IKESPIs(d []byte, port uint16) (spis []byte, first bool) {
	if IKEMarked(port) {
		if len(d) < IKEMarker || binary.BigEndian.Uint32(d) != 0 {
			return nil, false
		}
		d = d[IKEMarker:]
	}
	if len(d) < ikeHeader {
		return nil, false
	}
	if binary.BigEndian.Uint64(d[8:]) == 0 {
		return nil, true
	}
	return d[:16], false
}
