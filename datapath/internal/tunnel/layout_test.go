package tunnel

import (
	"testing"

	"weir/datapath/internal/noise"
	"weir/internal/handover/layout"
	"weir/internal/inet"
	"weir/internal/spec"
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

// Records hold these whole. A change here would go unnoticed between two builds
// of one release, and misplace keys or forget seen counters between releases.
func TestWhatRecordsHoldKeepsItsLayout(t *testing.T) {
	layout.Keeps[noise.Keys](t, `Send:0+32 Receive:32+32`)
	layout.Keeps[noise.Pending](t, `Chain:0+32 Hash:32+32 Ephemeral:64+32`)
	layout.Keeps[noise.Holder](t, `Cookie:0+16 Expires:16+8 LastMAC1:24+16`)
	layout.Keeps[inet.Addr](t, `IP:0+16 Port:16+2 Zone:20+4`)
	if windowWords != 128 || spec.IndexSlots != 1<<21 {
		t.Error("the sizes of the replay window and of the index table are part of the hand-over format")
	}
}
