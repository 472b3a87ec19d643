package noise

import (
	"encoding/binary"
	"time"

	"golang.org/x/crypto/chacha20poly1305"

	"weir/internal/inet"
)

const (
	labelMAC1   = "mac1----"
	labelCookie = "cookie--"

	cookieRotation = 120 * time.Second
	// A holder gives up early, so that a cookie does not expire on the way.
	cookieLifetime = cookieRotation - 5*time.Second
)

func mac1Key(recipient *Key) macKey {
	key := hash([]byte(labelMAC1), recipient[:])
	return newMACKey(key[:])
}

func putMAC1(msg []byte, recipient *Key) {
	key := mac1Key(recipient)
	field, covered := mac1Of(msg)
	*field = key.sum(covered)
}

// CheckMAC1 reports whether the sender of an initiation or a response knows
// our public key. It does not allocate.
func (id *Identity) CheckMAC1(msg []byte) bool {
	return hasMACs(msg) && id.mac1.verify(mac1Of(msg))
}

// Issuer gives out and checks cookies, which prove that a sender receives at
// its source address. Cookies change every two minutes because the number of
// the period goes into them. So an Issuer never changes, and any number of
// goroutines may use it.
type Issuer struct {
	secret macKey
}

// NewIssuer takes 32 secret random bytes.
func NewIssuer(seed *[32]byte) Issuer { return Issuer{newMACKey(seed[:])} }

func (is *Issuer) cookie(now time.Duration, from *inet.Addr) [macSize]byte {
	var b [30]byte
	copy(b[:], from.IP[:])
	binary.LittleEndian.PutUint16(b[16:], from.Port)
	binary.LittleEndian.PutUint32(b[18:], from.Zone)
	binary.LittleEndian.PutUint64(b[22:], uint64(now/cookieRotation))
	return is.secret.sum(b[:])
}

// CheckMAC2 reports whether an initiation or a response was made with the
// current cookie of its source. It does not allocate.
func (is *Issuer) CheckMAC2(now time.Duration, msg []byte, from *inet.Addr) bool {
	if !hasMACs(msg) {
		return false
	}
	cookie := is.cookie(now, from)
	key := newMACKey(cookie[:])
	return key.verify(mac2Of(msg))
}

// Reply writes the cookie reply to msg, which has passed id.CheckMAC1 and does
// not overlap out. nonce is fresh random bytes.
func (is *Issuer) Reply(out *CookieReply, now time.Duration, id *Identity, msg []byte, from *inet.Addr, nonce *[24]byte) {
	putStart(out[:], TypeCookieReply, binary.LittleEndian.Uint32(msg[4:]))
	copy(out.nonce(), nonce[:])
	cookie := is.cookie(now, from)
	mac1, _ := mac1Of(msg)
	must(chacha20poly1305.NewX(id.cookieKey[:])).Seal(out.cookie()[:0], out.nonce(), cookie[:], mac1[:])
}

// Holder keeps the cookie that one peer gave us. The zero value has none.
type Holder struct {
	Cookie  [macSize]byte
	Expires time.Duration
	// LastMAC1 is that of the last message sent, which a reply must answer.
	// It is zero when no reply is expected.
	LastMAC1 [macSize]byte
}

// Stamp is the last step before an initiation or a response is sent: it sets
// mac2 if there is a cookie, and notes which reply to expect.
func (h *Holder) Stamp(now time.Duration, msg []byte) {
	mac1, _ := mac1Of(msg)
	h.LastMAC1 = *mac1
	field, covered := mac2Of(msg)
	*field = [macSize]byte{}
	if now < h.Expires {
		key := newMACKey(h.Cookie[:])
		*field = key.sum(covered)
	}
}

// Accept takes the cookie from peer's reply to the last stamped message. Any
// other reply, or the same one again, changes nothing.
func (h *Holder) Accept(now time.Duration, peer *Key, reply *CookieReply) bool {
	if h.LastMAC1 == [macSize]byte{} {
		return false
	}
	key := hash([]byte(labelCookie), peer[:])
	var cookie [macSize]byte
	_, err := must(chacha20poly1305.NewX(key[:])).Open(cookie[:0], reply.nonce(), reply.cookie(), h.LastMAC1[:])
	if err != nil {
		return false
	}
	*h = Holder{Cookie: cookie, Expires: now + cookieLifetime}
	return true
}
