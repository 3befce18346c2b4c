package sys

import "golang.org/x/sys/unix"

// Command writes message in one call, to a device that takes commands that way.
func Command(fd FD, message []byte) error {
	for {
		if _, err := unix.Write(int(fd), message); err != unix.EINTR {
			return err
		}
	}
}

// Readable reports whether fd has something to read, or has failed.
func Readable(fd FD) bool {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
	return n > 0 || err != nil
}
