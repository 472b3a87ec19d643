package tunnel

import (
	"testing"

	"weir/internal/handover/layout"
)

func TestHandOverRecordsKeepTheirLayout(t *testing.T) {
	layout.Keeps[memberRecord](t, `key:0+32 psk:32+32 prefixes:64+4 bucket:68+2`)
	layout.Keeps[prefixRecord](t, `ip:0+16 bits:16+1`)
	layout.Keeps[peerRecord](t, `rx:0+16 tx:16+16 keepaliveAt:32+8 silentAt:40+8 traversed:48+8 retryAt:56+8 eraseAt:64+8 quietUntil:72+8
		lastHandshake:80+8 handshakes:88+8 cookie:96+40 endpoint:136+24 local:160+16 secret:176+32 answered:208+12
		number:220+4 tunnel:224+2 keepalive:226+2 anotherKeepalive:228+1 lastRekey:229+1 initiations:230+1`)
	layout.Keeps[sessionRecord](t, `born:0+8 sent:8+8 received:16+8 keys:24+64 pending:88+96 peer:184+4 index:188+4 remote:192+4 role:196+1
		initiator:197+1 hasBitmap:198+1`)
	layout.Keeps[dropRecord](t, `packets:0+8 peer:8+4 reason:12+36`)
}
