package cm

import (
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"unicode"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/uverbs"
)

// Error is a failed step. Use [errors.Is] to match its cause: a [syscall.Errno],
// a context's error, [ErrDisconnected] or one of package uverbs. After Close, it
// matches both [net.ErrClosed] and [os.ErrClosed].
type Error struct {
	_ struct{}
	// Op is the step, such as "resolve address", "resolve route" or "connect".
	Op string
	// Addr is the peer's address, or the local one where there is no peer.
	Addr string
	Err  error
}

func (e *Error) Error() string {
	// The address may be the caller's own text.
	quoted := fmt.Sprintf("%q", e.Addr)
	if quoted == `"`+e.Addr+`"` && e.Addr != "" {
		quoted = e.Addr
	}
	// The cause may repeat that text unquoted, as package net's errors do.
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' {
			return unicode.ReplacementChar
		}
		return r
	}, fmt.Sprintf("cm: %s %s: %v", e.Op, quoted, e.Err))
}

func (e *Error) Unwrap() error { return e.Err }

// ErrDisconnected means that one of the two ends has ended the connection.
var ErrDisconnected = errors.New("disconnected")

// RejectReason says why a request was refused, numbered as InfiniBand's
// connection manager does.
type RejectReason uint16

// The common reasons.
const (
	// RejectNoListener means that nothing listens at the address.
	RejectNoListener RejectReason = 8
	// RejectStale means that the peer still has a connection to a QP of this number,
	// as after this host has rebooted. Try again with a new QP, as [Dial] does.
	RejectStale RejectReason = 10
	// RejectByPeer means that the peer's program refused, or closed the request.
	// Linux also says so, without private data, if only its other addresses listen at the port.
	RejectByPeer RejectReason = 28
)

func (r RejectReason) String() string {
	switch r {
	case RejectNoListener:
		return "no listener"
	case RejectStale:
		return "stale connection"
	case RejectByPeer:
		return "rejected by the peer"
	}
	return fmt.Sprintf("reason %d", uint16(r))
}

// RejectError is a peer's refusal. It matches [syscall.ECONNREFUSED].
type RejectError struct {
	_      struct{}
	Reason RejectReason
	// PrivateData is the peer's, padded with zeros.
	PrivateData []byte
}

func (e *RejectError) Error() string { return fmt.Sprintf("connection refused: %v", e.Reason) }

func (e *RejectError) Unwrap() error {
	if e.Reason == RejectStale {
		return cmid.ErrStale
	}
	return syscall.ECONNREFUSED
}

// fail wraps err, if there is one and it does not name its step yet.
func fail(op, addr string, err error) error {
	if _, named := errors.AsType[*Error](err); named || err == nil {
		return err
	}
	switch {
	case errors.Is(err, cmid.ErrRemoved):
		err = uverbs.ErrDeviceRemoved
	case errors.Is(err, net.ErrClosed):
		err = closedError{err}
	}
	return &Error{Op: op, Addr: addr, Err: err}
}

// closedError also matches what package uverbs says of a closed object.
type closedError struct{ err error }

func (e closedError) Error() string   { return e.err.Error() }
func (e closedError) Unwrap() []error { return []error{e.err, os.ErrClosed} }

// withCleanup keeps err first, and as it is if cleaning up went well.
func withCleanup(err, cleanup error) error {
	if cleanup == nil {
		return err
	}
	return fmt.Errorf("%w; also %s", err, cleanup.Error())
}

// explainAddress adds to the kernel's failure to bind or to resolve an address.
func explainAddress(err error) error {
	switch {
	case errors.Is(err, syscall.EADDRNOTAVAIL):
		return fmt.Errorf("%w: no interface in this network namespace has the source address, or IPv6 is still testing it", err)
	case errors.Is(err, syscall.ENETUNREACH):
		return fmt.Errorf("%w: this network namespace has no route to the address", err)
	case errors.Is(err, syscall.ETIMEDOUT):
		return fmt.Errorf("%w: the address must answer a ping", err)
	}
	return explainNoDevice(err)
}

func explainNoDevice(err error) error {
	if errors.Is(err, syscall.ENODEV) {
		return fmt.Errorf("%w: no RDMA device has the interface that this address uses in this network namespace; "+
			"even within one host, use the RDMA interface's own address, not loopback", err)
	}
	return err
}
