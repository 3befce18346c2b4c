package pci

import (
	"bufio"
	"fmt"
	"io"
	"sync"
)

// qtest writes to a guest's bus through QEMU's qtest protocol, which is how
// interrupts get in: the proxy device offers no MSI-X. It is safe for
// concurrent use.
type qtest struct {
	mu      sync.Mutex
	conn    io.Writer
	replies *bufio.Reader
}

// newQTest takes the socket that was given to QEMU as in [qtestArgs].
func newQTest(conn io.ReadWriter) *qtest {
	return &qtest{conn: conn, replies: bufio.NewReader(conn)}
}

// qtestArgs returns the QEMU arguments that serve qtest on a descriptor.
func qtestArgs(fd int) []string {
	return []string{"-chardev", fmt.Sprint("socket,id=qtest,fd=", fd), "-object", "qtest,id=msi,chardev=qtest,log=none"}
}

// write32 returns once the write is done. The address must not be a proxied
// BAR: QEMU does not expect two of its threads there.
func (q *qtest) write32(address uint64, value uint32) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if _, err := fmt.Fprintf(q.conn, "writel %#x %#x\n", address, value); err != nil {
		return fmt.Errorf("qtest: %w", err)
	}
	reply, err := q.replies.ReadString('\n')
	if err != nil {
		return fmt.Errorf("qtest: %w", err)
	}
	if reply != "OK\n" {
		return fmt.Errorf("qtest: unexpected reply %q", reply)
	}
	return nil
}
