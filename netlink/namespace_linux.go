package netlink

import (
	"errors"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

// within runs do with the goroutine's thread in a network namespace. The goroutine
// must end afterwards, which discards the thread if it could not be brought back.
func within(namespace *os.File, do func() error) error {
	enter := func(namespace *os.File) error {
		return withDescriptor(namespace, func(fd int) error { return unix.Setns(fd, unix.CLONE_NEWNET) })
	}
	runtime.LockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer home.Close()
	if sameFile(home, namespace) {
		defer runtime.UnlockOSThread()
		return do() // Entering would take CAP_SYS_ADMIN even so.
	}
	if err := enter(namespace); err != nil {
		runtime.UnlockOSThread()
		return err
	}
	err = do()
	stranded := enter(home)
	if stranded != nil {
		return errors.Join(err, stranded)
	}
	runtime.UnlockOSThread()
	return err
}

func sameFile(a, b *os.File) bool {
	first, errA := a.Stat()
	second, errB := b.Stat()
	return errA == nil && errB == nil && os.SameFile(first, second)
}
