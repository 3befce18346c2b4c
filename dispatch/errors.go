package dispatch

import (
	"errors"
	"fmt"
	"os"
	"syscall"
)

var errClosed error = &cause{"dispatch: the queue or its dispatcher is closed", os.ErrClosed}

var errDropped = errors.New("its QP was closed or reset")

func invalid(format string, args ...any) error {
	return &cause{"dispatch: " + fmt.Sprintf(format, args...), syscall.EINVAL}
}

// cause is an error with words of its own that matches a more general one.
type cause struct {
	text    string
	general error
}

func (c *cause) Error() string { return c.text }
func (c *cause) Unwrap() error { return c.general }

// RequestError is the failure or refusal of one request of a batch, or of one receive buffer.
// Use [errors.Is] to match its cause, such as a [uverbs.Status].
type RequestError struct {
	_ struct{}
	// Index is the request's place in the batch, from 0.
	Index int
	Err   error
}

func (e *RequestError) Error() string { return fmt.Sprintf("dispatch: request %d: %v", e.Index, e.Err) }
func (e *RequestError) Unwrap() error { return e.Err }

// PendingError is a wait that its context ended. The device may use the requests'
// memory until the channel of Batch.Done is closed.
type PendingError struct {
	_     struct{}
	Batch Batch
	// Err is the context's.
	Err error
}

func (e *PendingError) Error() string {
	return fmt.Sprintf("dispatch: %v; the requests go on, and hold their memory", e.Err)
}

func (e *PendingError) Unwrap() error { return e.Err }
