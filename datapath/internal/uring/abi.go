package uring

// The layouts and numbers of linux/io_uring.h that weir uses.

// SQE is a request.
type SQE struct {
	Op       uint8
	Flags    uint8
	OpBits   uint16 // ioprio
	File     int32
	Addr2    uint64 // also the file offset
	Addr     uint64
	Len      uint32
	OpFlags  uint32
	UserData uint64
	Buffer   uint16 // a provided-buffer group or a registered buffer
	_        uint16
	AddrLen  uint16
	_        [18]byte
}

// CQE is a completion.
type CQE struct {
	UserData uint64
	Result   int32
	Flags    uint32
}

// Operations.
const (
	OpNop           = 0
	OpWritev        = 2
	OpWriteFixed    = 5
	OpPollAdd       = 6
	OpSendmsg       = 9
	OpRecvmsg       = 10
	OpCancel        = 14
	OpWrite         = 23
	OpSend          = 26
	OpSendmsgZC     = 48
	OpReadMultishot = 49
	OpWritevFixed   = 61
)

// Bits of SQE.Flags.
const (
	FixedFile    = 1 << 0
	SelectBuffer = 1 << 5
	SkipSuccess  = 1 << 6
)

// Bits of SQE.OpBits, and of SQE.Len for OpPollAdd.
const (
	RecvMultishot   = 1 << 1
	SendFixedBuffer = 1 << 2
	SendReportUsage = 1 << 3
	PollMultishot   = 1 << 0
)

// Bits of CQE.Flags, and of the result of a notification.
const (
	HasBuffer    = 1 << 0
	More         = 1 << 1
	Notification = 1 << 3
	BufferShift  = 16
	UsageCopied  = 1 << 31
)

// RecvmsgOut starts each buffer that a multishot RECVMSG fills.
type RecvmsgOut struct{ NameLen, ControlLen, PayloadLen, Flags uint32 }

const (
	setupSQPoll       = 1 << 1
	setupSQAffinity   = 1 << 2
	setupCQSize       = 1 << 3
	setupAttachWQ     = 1 << 5
	setupSubmitAll    = 1 << 7
	setupTaskrunFlag  = 1 << 9
	setupSingleIssuer = 1 << 12
	setupDeferTaskrun = 1 << 13

	enterGetEvents      = 1 << 0
	enterSQWakeup       = 1 << 1
	enterExtArg         = 1 << 3
	enterRegisteredRing = 1 << 4

	sqNeedWakeup = 1 << 0
	sqCQOverflow = 1 << 1
	sqTaskrun    = 1 << 2

	offsetSQEs = 0x10000000

	registerBuffers     = 0
	registerFilesUpdate = 6
	registerProbe       = 8
	registerFiles2      = 13
	registerRingFDs     = 20
	unregisterRingFDs   = 21
	registerBufferRing  = 22

	resourceSparse = 1 << 0
	opSupported    = 1 << 0
)

type params struct {
	sqEntries, cqEntries, flags uint32
	pollerCPU, pollerIdle       uint32
	features, attach            uint32
	_                           [3]uint32
	sq                          struct {
		head, tail, _, _, flags, _, array, _ uint32
		_                                    uint64
	}
	cq struct {
		head, tail, _, _, _, cqes, _, _ uint32
		_                               uint64
	}
}

type waitArg struct {
	_       [2]uint64
	timeout uint64
}

type resourceRegister struct {
	count, flags uint32
	_            [3]uint64
}

type resourceUpdate struct {
	offset, _ uint32
	data      uint64
}

type probe struct {
	_   [16]byte
	ops [256]struct {
		_     [2]uint8
		flags uint16
		_     uint32
	}
}

type bufferRingRegister struct {
	addr    uint64
	entries uint32
	group   uint16
	_       [26]byte
}

type providedBuffer struct {
	addr uint64
	len  uint32
	// The id is in the low half. In the first entry the high half is the ring's tail.
	idTail uint32
}
