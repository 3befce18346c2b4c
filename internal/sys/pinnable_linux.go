package sys

import (
	"math"
	"os"

	"golang.org/x/sys/unix"
)

// Pinnable returns how many bytes this process may pin in all, which is
// math.MaxUint64 if it has no limit or is exempt.
func Pinnable() uint64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY || mayExceedLockedLimit() {
		return math.MaxUint64
	}
	return limit.Cur
}

// mayExceedLockedLimit looks for CAP_IPC_LOCK, which counts only in the initial user
// namespace. Without /proc, it takes the process to be in that one.
func mayExceedLockedLimit() bool {
	var sets [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0])
	if err != nil || sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	const initial = "user:[4026531837]" // The kernel fixes this number, PROC_USER_INIT_INO.
	namespace, err := os.Readlink("/proc/self/ns/user")
	return err != nil || namespace == initial
}
