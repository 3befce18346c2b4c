package rdmanet

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"syscall"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

// network is the Net of errors.
const network = "rdma"

// timeoutError shows a timeout to [net.OpError], which does not look through wrapping.
type timeoutError struct{ error }

func (e timeoutError) Unwrap() error { return e.error }

func (e timeoutError) Timeout() bool {
	cause, ok := errors.AsType[net.Error](e.error)
	return ok && cause.Timeout()
}

// temporaryError is what makes net/http and gRPC call Accept again.
type temporaryError struct{ error }

func (e temporaryError) Unwrap() error { return e.error }
func (temporaryError) Temporary() bool { return true }

func violationf(format string, args ...any) error {
	return fmt.Errorf("%w: the peer %s", syscall.EPROTO, fmt.Sprintf(format, args...))
}

// explain returns why a request failed. A disconnection fails requests too, and so
// is seen after everything that the peer sent before it. It runs without c.mu.
func (c *Conn) explain(wc *uverbs.Completion) error {
	// The link ends whenever its QP fails, and knows what else has happened to it.
	select {
	case <-c.link.Done():
	case <-c.lifetime.Done():
	}
	ended := c.link.Err()
	cause := cmp.Or(ended, wc.Err())
	if wc.Status != uverbs.StatusFlushed && errors.Is(ended, cm.ErrDisconnected) {
		cause = wc.Err() // The peer has hung up over the same failure.
	}
	switch {
	case errors.Is(ended, uverbs.ErrDeviceRemoved):
		return ended
	case errors.Is(cause, cm.ErrDisconnected):
		return syscall.ECONNRESET
	case errors.Is(cause, uverbs.StatusRetryExceeded):
		return timeoutError{fmt.Errorf("%w: %w", syscall.ETIMEDOUT, cause)}
	}
	return fmt.Errorf("%w: %w", syscall.ECONNRESET, cause)
}
