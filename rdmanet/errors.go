package rdmanet

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"syscall"
	"time"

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

const silenceCauses = "its host or the network is down, or the path drops packets of the connection's MTU"

// causeDelay is how long the reason for a flush may take to follow it. A QP that fails
// on the peer's request tells why in an event, which takes another way than completions.
const causeDelay = time.Second

// explain returns why a request failed. A disconnection fails requests too, and so
// is seen after everything that the peer sent before it. It runs without c.mu.
func (c *Conn) explain(wc *uverbs.Completion) error {
	if wc.Status == uverbs.StatusFlushed {
		select {
		case <-c.link.Done():
		case <-c.lifetime.Done():
		case <-time.After(causeDelay):
		}
	}
	ended := c.link.Err()
	cause := cmp.Or(c.qp.Err(), wc.Err())
	if ended != nil && (wc.Status == uverbs.StatusFlushed || !errors.Is(ended, cm.ErrDisconnected)) {
		cause = ended
	}
	switch {
	case errors.Is(ended, uverbs.ErrDeviceRemoved):
		return ended
	case errors.Is(cause, cm.ErrDisconnected):
		return syscall.ECONNRESET
	case errors.Is(cause, uverbs.StatusRetryExceeded):
		return timeoutError{fmt.Errorf("%w: the peer has not answered a write; %s", syscall.ETIMEDOUT, silenceCauses)}
	}
	return fmt.Errorf("%w: %w", syscall.ECONNRESET, cause)
}
