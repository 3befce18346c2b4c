//go:build !linux

package selftest

func kernelRelease() string { return "unknown" }
