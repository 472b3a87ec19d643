//go:build !amd64 || purego

package aead

// engine leaves every job to x/crypto.
type engine = single
