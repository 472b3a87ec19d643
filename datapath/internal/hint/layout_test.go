package hint

import (
	"testing"

	"weir/internal/handover/layout"
)

func TestHandOverRecordsKeepTheirLayout(t *testing.T) {
	layout.Keeps[Record](t, `Entry:0+8 Set:8+4`)
}
