package uverbs

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/sys"
)

// Error is a failed operation. Use [errors.Is] to match its cause: one of this
// package's Err values, a [Status], a [syscall.Errno], [os.ErrClosed] or
// [errors.ErrUnsupported].
type Error struct {
	_ struct{}
	// Op is what was attempted, such as "create QP".
	Op string
	// Device is the device's name, if one was chosen.
	Device string
	Err    error
}

func (e *Error) Error() string {
	if e.Device == "" {
		return fmt.Sprintf("uverbs: %s: %v", e.Op, e.Err)
	}
	return fmt.Sprintf("uverbs: %s: %s: %v", printable(e.Device), e.Op, e.Err)
}

func (e *Error) Unwrap() error { return e.Err }

// Causes of an [Error]. Most also match the nearest errno.
var (
	// ErrNoDevice means that no device has the name asked for, or an active port.
	ErrNoDevice = newCause("no RDMA device", syscall.ENODEV)
	// ErrNoProvider means that the device's provider was not imported, or does not
	// exist. Only in the second case does the error match [errors.ErrUnsupported] too.
	ErrNoProvider = errors.New("no provider")
	// ErrNoGID means that the port has no address that suits the request.
	ErrNoGID = newCause("no suitable GID", syscall.EADDRNOTAVAIL)
	// ErrDeviceRemoved means that the device failed or is gone. Only Close still works.
	ErrDeviceRemoved = newCause("device failed or was removed", syscall.EIO)
	// ErrInUse means that an object will be released only when its user lets go.
	ErrInUse = newCause("in use", syscall.EBUSY)
	// ErrOverrun means that a CQ filled up and lost completions. It is permanent.
	ErrOverrun = newCause("completion queue overrun", syscall.EOVERFLOW)

	// ErrQueueFull means that completions must be polled before more can be posted.
	// See also [QP.WaitRoom].
	ErrQueueFull = newCause("queue full", syscall.ENOBUFS)
	// ErrTooManySGEs means that a request has more slices than its queue allows.
	ErrTooManySGEs = newCause("too many scatter/gather entries", syscall.EINVAL)
	// ErrInlineTooLarge means that a request has more inline bytes than its queue allows.
	ErrInlineTooLarge = newCause("inline data too large", syscall.EINVAL)
	// ErrMessageSize means that a message is too long, or a receive too short, for its queue.
	ErrMessageSize = newCause("bad message size", syscall.EMSGSIZE)
	// ErrState means that the QP's state does not allow the operation.
	ErrState = newCause("wrong QP state", syscall.EINVAL)
	// ErrOutOfRange means that a request reaches beyond its [Remote], or an offset
	// beyond its region.
	ErrOutOfRange = newCause("out of range", syscall.EINVAL)
	// ErrAccess means that a region or a [Remote] does not grant what a request needs.
	ErrAccess = newCause("access not granted", syscall.EINVAL)
)

var errClosed = newCause("use after Close", os.ErrClosed)

// cause is an error with words of its own that matches a more general one.
type cause struct {
	text    string
	general error
}

func newCause(text string, general error) error { return &cause{text, general} }

func (c *cause) Error() string { return c.text }
func (c *cause) Unwrap() error { return c.general }

// firstError returns the first of errs that is not nil.
func firstError(errs ...error) error {
	for _, err := range errs {
		if err != nil {
			return err
		}
	}
	return nil
}

// fail wraps err, if there is one, and explains the kernel's terser answers.
func (d *Device) fail(op string, err error) error {
	var pin *driver.PinError
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrDeviceRemoved), errors.Is(err, errRawPrivilege):
	case d.isRemoval(err):
		err = ErrDeviceRemoved
	case errors.Is(err, syscall.EPROTONOSUPPORT):
		// The newest command that every program needs is the query of the GID table.
		err = fmt.Errorf("%w (%w)", driver.Lacker("the kernel or its driver").Lacks("this command; goverbs needs at least Linux 5.10"), err)
	case errors.As(err, &pin):
		err = explainPinning(err, pin.Bytes)
	}
	return &Error{Op: op, Device: d.info.Name, Err: err}
}

// explainPinning names the locked-memory limit, which the kernel reports as
// ENOMEM, or as EPERM if it is zero.
func explainPinning(refusal error, bytes int) error {
	if !errors.Is(refusal, syscall.ENOMEM) && !errors.Is(refusal, syscall.EPERM) {
		return refusal
	}
	locked, err := sys.QueryLockedMemory()
	if err != nil || locked.Unlimited {
		return refusal
	}
	pinned := ""
	if locked.Pinned != "" {
		pinned = ", with VmPin at " + locked.Pinned
	}
	return fmt.Errorf("%w; pinning %d bytes may exceed the locked-memory limit of %d bytes%s; "+
		"raise RLIMIT_MEMLOCK (ulimit -l, or LimitMEMLOCK in systemd) or grant CAP_IPC_LOCK", refusal, bytes, locked.Limit, pinned)
}
