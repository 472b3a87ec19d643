// Package layout lets tests pin the records of the hand-over format.
package layout

import (
	"fmt"
	"reflect"
	"strings"
	"testing"
)

// Keeps fails unless T begins with the fields of a released format, given as
// "name:offset+size ...". A record may only grow, into its padding or at its end.
func Keeps[T any](t *testing.T, released string) {
	t.Helper()
	record := reflect.TypeFor[T]()
	var fields []string
	for i := range record.NumField() {
		if f := record.Field(i); f.Name != "_" {
			fields = append(fields, fmt.Sprintf("%s:%d+%d", f.Name, f.Offset, f.Type.Size()))
		}
	}
	if got := strings.Join(fields, " "); !strings.HasPrefix(got+" ", strings.Join(strings.Fields(released), " ")+" ") {
		t.Errorf("%v is no longer laid out as released; it is\n%s", record, got)
	}
}
