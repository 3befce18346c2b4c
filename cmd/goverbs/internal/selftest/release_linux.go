package selftest

import "golang.org/x/sys/unix"

// kernelRelease does without /proc, which a container may lack.
func kernelRelease() string {
	var system unix.Utsname
	if unix.Uname(&system) != nil {
		return "unknown"
	}
	return unix.ByteSliceToString(system.Release[:])
}
