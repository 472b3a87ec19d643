//go:build !amd64 || purego

package vnet

func sum(b []byte) uint32 { return sumPortable(b) }

func copySum(dst, src []byte) uint32 { return copySumPortable(dst, src) }
