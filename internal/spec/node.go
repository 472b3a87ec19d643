// Package spec says, in plain structs, what a node is asked to do. The
// configuration is read into them, with every default filled in, and steering
// and datapath act on them.
package spec

// Limits of one node.
const (
	MaxWorkers           = 256
	MaxBuckets           = 65536
	MaxListeners         = 1024 // bound addresses, over all services and tunnels
	MaxBackends          = 4096 // in one service
	MaxUpstreamAddresses = 255  // in one service
	MaxTunnels           = 64
	MaxPeers             = 500_000 // over all tunnels
)

// Engine names the way in which workers do I/O.
type Engine string

// The engines.
const (
	EngineAuto   Engine = "auto"
	EngineURing  Engine = "uring"
	EngineSQPoll Engine = "sqpoll"
	EngineMmsg   Engine = "mmsg"
)

// Workers sizes the datapath. It is fixed for the life of a process.
type Workers struct {
	CPUs         []int // one worker is pinned to each entry; a CPU may repeat
	Buckets      int   // a power of two; bucket b starts on worker b % len(CPUs)
	Engine       Engine
	MaxFlows     int
	Ports        PortRange // the source ports towards backends
	SocketBuffer int       // bytes of receive and of send buffer for each socket
	// PollerCPUs has one entry for each sqpoll thread, and worker w uses thread
	// w % len(PollerCPUs). Empty: each worker has its own, which is not pinned.
	PollerCPUs []int
	NoGSO      bool // neither send nor receive trains
	NoZeroCopy bool
}

// PortRange is a range of ports, both ends included.
type PortRange struct{ First, Last uint16 }

// Len is the number of ports in r.
func (r PortRange) Len() int { return int(r.Last) - int(r.First) + 1 }

// Move sends a bucket to a worker.
type Move struct{ Bucket, To int }
