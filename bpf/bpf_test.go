package bpf

import (
	"testing"

	"github.com/cilium/ebpf/asm"
)

// Newer kernels accept what Linux 6.1 refuses without CAP_PERFMON, so loading
// the programs here would not show it.
func TestStackIsWrittenInWholeWords(t *testing.T) {
	spec, err := Spec()
	if err != nil {
		t.Fatal(err)
	}
	for name, program := range spec.Programs {
		for i, in := range program.Instructions {
			if in.OpCode.Class().IsStore() && in.Dst == asm.RFP && in.OpCode.Size() != asm.DWord {
				t.Errorf("%s, instruction %d: %v; move the variable to scratch.h", name, i, in)
			}
		}
	}
}
