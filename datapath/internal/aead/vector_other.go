//go:build !amd64 || purego

package aead

// vector leaves every job to x/crypto.
type vector struct{}

func (*vector) seal(jobs []Job) []Job { return jobs }
func (*vector) open(jobs []Job) []Job { return jobs }
