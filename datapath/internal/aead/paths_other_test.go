//go:build !amd64 || purego

package aead

import "testing"

func paths() []string { return []string{"default"} }

func force(testing.TB, string) {}
