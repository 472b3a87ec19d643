package sink

import (
	"encoding/binary"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

// Offsets in a frame.
const (
	offEtherType = 12
	offProtocol  = 23
	offAddresses = 26
	offPorts     = 34
	offPayload   = 42
	copied       = offPayload + 4 // the headers and the packet's number
)

// Offsets in struct __sk_buff.
const (
	skbLen     = 0
	skbIfindex = 40
	skbGSOSize = 176
)

// The stack holds a copy of the headers, placed so that the addresses are
// aligned, and a map key.
const (
	frame = -62
	key   = -8
)

const (
	tcNext  = -1
	tcDrop  = 2
	xdpDrop = 1
	xdpPass = 2
)

// context holds the program's argument.
const context = asm.R6

func wireOrder(v uint16) int32 {
	return int32(binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, v)))
}

// match copies the headers with the helper load, and jumps to "other" unless
// they are those of UDP in IPv4, from or to port.
func match(load asm.BuiltinFunc, port uint16) asm.Instructions {
	return asm.Instructions{
		asm.Mov.Reg(context, asm.R1),
		asm.Mov.Imm(asm.R2, 0),
		asm.Mov.Reg(asm.R3, asm.RFP),
		asm.Add.Imm(asm.R3, frame),
		asm.Mov.Imm(asm.R4, copied),
		load.Call(),
		asm.JNE.Imm(asm.R0, 0, "other"),
		asm.LoadMem(asm.R0, asm.RFP, frame+offEtherType, asm.Half),
		asm.JNE.Imm(asm.R0, wireOrder(unix.ETH_P_IP), "other"),
		asm.LoadMem(asm.R0, asm.RFP, frame+offProtocol, asm.Byte),
		asm.JNE.Imm(asm.R0, unix.IPPROTO_UDP, "other"),
		asm.LoadMem(asm.R0, asm.RFP, frame+offPorts, asm.Half),
		asm.JEq.Imm(asm.R0, wireOrder(port), "ours"),
		asm.LoadMem(asm.R0, asm.RFP, frame+offPorts+2, asm.Half),
		asm.JNE.Imm(asm.R0, wireOrder(port), "other"),
		asm.Mov.Imm(asm.R7, 1).WithSymbol("ours"),
	}
}

// segments sets R7 to the number of datagrams in a train. gso_segs would not
// do: it is zero in a train that was written to a TUN device.
func segments() asm.Instructions {
	return asm.Instructions{
		asm.LoadMem(asm.R1, context, skbGSOSize, asm.Word),
		asm.JEq.Imm(asm.R1, 0, "record"),
		asm.LoadMem(asm.R7, context, skbLen, asm.Word),
		asm.Add.Reg(asm.R7, asm.R1),
		asm.Sub.Imm(asm.R7, offPayload+1),
		asm.Div.Reg(asm.R7, asm.R1),
	}
}

// record adds R7 to slot 0 of slots, and stores the time in the slot of the
// packet's number, if it has one.
func record(slots *ebpf.Map, drop int32) asm.Instructions {
	lookup := asm.Instructions{
		asm.StoreMem(asm.RFP, key, asm.R8, asm.Word),
		asm.LoadMapPtr(asm.R1, slots.FD()),
		asm.Mov.Reg(asm.R2, asm.RFP),
		asm.Add.Imm(asm.R2, key),
		asm.FnMapLookupElem.Call(),
	}
	return slices.Concat(
		asm.Instructions{
			asm.LoadMem(asm.R8, asm.RFP, frame+offPayload, asm.Word).WithSymbol("record"),
			asm.JEq.Imm(asm.R8, 0, "count"),
			asm.FnKtimeGetNs.Call(),
			asm.Mov.Reg(asm.R9, asm.R0),
		}, lookup, asm.Instructions{
			asm.JEq.Imm(asm.R0, 0, "count"),
			asm.StoreMem(asm.R0, 0, asm.R9, asm.DWord),
			asm.Mov.Imm(asm.R8, 0).WithSymbol("count"),
		}, lookup, asm.Instructions{
			asm.JEq.Imm(asm.R0, 0, "drop"),
			asm.StoreXAdd(asm.R0, asm.R7, asm.DWord),
		}, verdict("drop", drop))
}

// bounce sends the packet back with its addresses and ports swapped, which
// leaves its checksums right.
func bounce() asm.Instructions {
	var code asm.Instructions
	for _, field := range []struct{ at, size int16 }{{0, 6}, {offAddresses, 4}, {offPorts, 2}} {
		for at := frame + field.at; at < frame+field.at+field.size; at += 2 {
			code = append(code,
				asm.LoadMem(asm.R1, asm.RFP, at, asm.Half),
				asm.LoadMem(asm.R2, asm.RFP, at+field.size, asm.Half),
				asm.StoreMem(asm.RFP, at, asm.R2, asm.Half),
				asm.StoreMem(asm.RFP, at+field.size, asm.R1, asm.Half))
		}
	}
	return append(code,
		asm.Mov.Reg(asm.R1, context),
		asm.Mov.Imm(asm.R2, 0),
		asm.Mov.Reg(asm.R3, asm.RFP),
		asm.Add.Imm(asm.R3, frame),
		asm.Mov.Imm(asm.R4, offPorts+4),
		asm.Mov.Imm(asm.R5, 0),
		asm.FnSkbStoreBytes.Call(),
		asm.LoadMem(asm.R1, context, skbIfindex, asm.Word),
		asm.Mov.Imm(asm.R2, 0),
		asm.FnRedirect.Call(),
		asm.Return())
}

func verdict(label string, value int32) asm.Instructions {
	return asm.Instructions{asm.Mov.Imm(asm.R0, value).WithSymbol(label), asm.Return()}
}

func program(mode Mode, port uint16, slots *ebpf.Map) *ebpf.ProgramSpec {
	spec := &ebpf.ProgramSpec{Name: "bench_sink", Type: ebpf.SchedCLS, License: "Dual MIT/GPL"}
	switch mode {
	case CountTC:
		spec.Instructions = slices.Concat(match(asm.FnSkbLoadBytes, port), segments(), record(slots, tcDrop), verdict("other", tcNext))
	case CountXDP:
		spec.Type, spec.AttachType = ebpf.XDP, ebpf.AttachXDP
		spec.Instructions = slices.Concat(match(asm.FnXdpLoadBytes, port), record(slots, xdpDrop), verdict("other", xdpPass))
	case Echo:
		spec.Instructions = slices.Concat(match(asm.FnSkbLoadBytes, port), bounce(), verdict("other", tcNext))
	}
	return spec
}
