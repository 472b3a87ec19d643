package stats

// Plan is the balancer's view of the node.
type Plan struct {
	Buckets []PlanBucket // indexed by bucket
	Workers []PlanWorker // indexed by worker
}

// PlanBucket is one bucket of a Plan.
type PlanBucket struct {
	Bucket
	Rate   float64 // Load per second, smoothed
	Pinned bool
}

// PlanWorker is one worker of a Plan.
type PlanWorker struct {
	Buckets int
	Rate    float64 // the sum of its buckets' rates
	Drained bool
}
