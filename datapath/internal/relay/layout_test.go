package relay

import (
	"testing"

	"weir/internal/handover/layout"
)

func TestHandOverRecordsKeepTheirLayout(t *testing.T) {
	layout.Keeps[flowRecord](t, `started:0+8 seen:8+8 up:16+16 down:32+16 hint:48+8 client:56+24 backend:80+24 local:104+16 source:120+16
		upstream:136+4 slot:140+4 mark:144+4 listener:148+2 port:150+2 resting:152+1 offloaded:153+1 introduced:154+1
		borrowed:155+1 cidLength:156+1 cids:157+1 renew:158+1 choice:159+1`)
	layout.Keeps[socketRecord](t, `emptied:0+8 drops:8+4 index:12+2 port:14+2 is4:16+1 sourced:17+1 fragments:18+1`)
}
