package sys

import (
	"io"
	"os"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The calls in this file cannot block, and are made without telling Go's scheduler.
// Told of a call after the process was idle, it wakes its monitor thread, which costs
// several times as much as the call.

// QuickCommand is [Command] for one in which the kernel does not sleep.
func QuickCommand(fd FD, message []byte) error {
	// Sound: converted in the call, so message stays alive and in place.
	_, _, errno := syscall.RawSyscall6(unix.SYS_WRITE, uintptr(fd), uintptr(unsafe.Pointer(&message[0])), uintptr(len(message)), 0, 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// ReadRecords passes each record of a [Pollable] file to handle, and returns the error
// that ends the file. That is [os.ErrClosed] once it is closed, which handle must not do.
// An end that the kernel announces together with a record may go unnoticed.
func ReadRecords[Record any](file syscall.Conn, handle func(*Record)) error {
	conn, err := file.SyscallConn()
	if err != nil {
		return err
	}
	// A read gives one record, and the netpoller reports only new ones. With a vector
	// for each record, one call both takes them and shows that there are no more.
	const batch = 2
	var records [batch]Record
	var vectors [batch]unix.Iovec
	size := unsafe.Sizeof(records[0])
	for i := range vectors {
		// Sound: the kernel writes size bytes there.
		vectors[i].Base = (*byte)(unsafe.Pointer(&records[i]))
		vectors[i].SetLen(int(size))
	}
	alarm := time.AfterFunc(time.Hour, func() {})
	alarm.Stop()
	defer alarm.Stop()
	var failure error
	// Starting conn.Read anew would forget the netpoller's report of a record.
	err = conn.Read(func(fd uintptr) (done bool) {
		for {
			// Sound: converted in the call, so the vectors stay alive and in place.
			n, _, errno := syscall.RawSyscall6(unix.SYS_READV, fd, uintptr(unsafe.Pointer(&vectors)), batch, 0, 0, 0)
			switch {
			case errno != 0:
				failure = errno
				return errno != unix.EAGAIN
			case n == 0:
				failure = io.EOF
				return true
			}
			keepPreempting(alarm)
			for i := range n / size {
				handle(&records[i])
			}
			if n < batch*size {
				return false
			}
		}
	})
	if err != nil {
		// The error for a closed file has no name outside the standard library.
		if conn.Control(func(uintptr) {}) != nil {
			return os.ErrClosed
		}
		return err
	}
	return failure
}

// keepPreempting makes up for not telling the scheduler. The monitor thread, which preempts
// goroutines, sleeps for up to a minute once the process is idle. The netpoller does not wake
// it: only an ordinary system call does, or a timer that it saw before it slept. So while
// records keep coming, there is always a timer that is soon due.
func keepPreempting(alarm *time.Timer) {
	const timeSlice = 10 * time.Millisecond
	if pending := alarm.Reset(timeSlice); !pending {
		_, _, _ = syscall.Syscall(unix.SYS_GETPID, 0, 0, 0)
	}
}
