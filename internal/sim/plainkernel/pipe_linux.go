package plainkernel

import (
	"os"
	"syscall"
)

// pipe returns its reading end as a bare descriptor, as the kernel would.
func pipe() (reader uint64, writer *os.File, err error) {
	var fds [2]int
	if err := syscall.Pipe2(fds[:], syscall.O_CLOEXEC); err != nil {
		return 0, nil, err
	}
	return uint64(fds[0]), os.NewFile(uintptr(fds[1]), "events"), nil
}
