package relay

import (
	"testing"

	"pgregory.net/rapid"
)

func TestIndexAgainstAMap(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var x index
		model := map[uint32]uint32{} // number to hash
		// Few hashes, around the end of the table, make long runs that wrap.
		hashes := rapid.Map(rapid.Int32Range(-6, 6), func(h int32) uint32 { return uint32(h) })
		for _, id := range rapid.SliceOfN(rapid.Uint32Range(0, 40), 30, 300).Draw(t, "toggles") {
			hash, there := model[id]
			if there {
				x.remove(hash, id)
				delete(model, id)
			} else {
				hash = hashes.Draw(t, "hash")
				x.add(hash, id)
				model[id] = hash
			}
			if _, found := x.find(hash, func(other uint32) bool { return other == id }); found == there || x.used != len(model) {
				t.Fatalf("%d found: %v; %d entries, want %d", id, found, x.used, len(model))
			}
			for id, hash := range model {
				if _, found := x.find(hash, func(other uint32) bool { return other == id }); !found {
					t.Fatalf("%d is lost", id)
				}
			}
		}
	})
}
