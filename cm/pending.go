package cm

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// pending is a connection that has not been made yet.
type pending struct {
	*binding
	options Options
	// started is set by the first Connect, Accept or Reject.
	started atomic.Bool
	// settled is set once the binding has been closed, or has passed to a Conn.
	settled atomic.Bool
}

// LocalAddr returns this end's address.
func (r *pending) LocalAddr() netip.AddrPort { return r.local }

// RemoteAddr returns the peer's address.
func (r *pending) RemoteAddr() netip.AddrPort { return r.remote }

// DevicePort returns the device and its port, without opening the device.
func (r *pending) DevicePort() (device netlink.DeviceIndex, port int) {
	return netlink.DeviceIndex(r.device.Index), r.required.Port
}

// Device returns the shared device, from which to make a PD, CQs or an SRQ.
// Do not close it; the package's documentation says how long it stays open.
func (r *pending) Device() (*uverbs.Device, error) { return r.sharedDevice() }

// NewQP creates the QP, so that receives can be posted before the peer sends.
// The QP is not the caller's to close or to move between states.
//
// A nil pd means a new one on the shared device; it is [uverbs.QP.PD]. A config
// without CQs gets a new one that cannot overrun; it is [uverbs.QP.SendCQ] and
// [uverbs.QP.RecvCQ]. These two are closed with the QP, though regions made from the
// PD remain the caller's to close. What the caller supplies remains its own, may
// serve many connections, and may come from a Device that it opened itself.
// The type, port and partition in config are filled in; [Options.QP] is not used.
func (r *pending) NewQP(pd *uverbs.PD, config uverbs.QPConfig) (*uverbs.QP, error) {
	return r.newQP(pd, config)
}

// Close gives up, and closes the QP if there is one. Once the connection is made
// it does nothing, so it can be deferred.
func (r *pending) Close() error {
	wasSettled := r.settled.Swap(true)
	if wasSettled {
		return nil
	}
	return r.fail("close", r.close())
}

// start claims the one Connect, Accept or Reject that r is good for.
func (r *pending) start() error {
	wasStarted := r.started.Swap(true)
	if wasStarted {
		return net.ErrClosed
	}
	return nil
}

func (r *pending) newHandshake() handshake {
	if r.iWARP {
		return iWARPHandshake{r.binding, r.options}
	}
	return &ibHandshake{binding: r.binding, options: r.options, from: r.local}
}

// conclude runs a handshake. The binding passes to the connection, or is closed.
func (r *pending) conclude(op string, shake func() (outcome, error)) (*Conn, error) {
	if err := r.start(); err != nil {
		return nil, r.fail(op, err)
	}
	result, err := shake()
	if err != nil {
		return nil, r.fail(op, withCleanup(r.blameRemoval(err), r.Close()))
	}
	wasClosed := r.settled.Swap(true)
	if wasClosed {
		return nil, r.fail(op, net.ErrClosed)
	}
	return newConn(r.binding, result), nil
}

// blameRemoval corrects what the kernel says between the start of a device's
// removal and the moment that it has destroyed the ID.
func (r *pending) blameRemoval(err error) error {
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, errAbandoned) {
		if _, missing := r.findDevice(); errors.Is(missing, uverbs.ErrNoDevice) {
			return uverbs.ErrDeviceRemoved
		}
	}
	return err
}

// offer creates the QP if the caller has not, and returns what this end proposes.
func (r *pending) offer(ctx context.Context, privateData []byte, room int) (cmid.Params, error) {
	if err := cmp.Or(checkPrivateData(privateData, room), ctx.Err()); err != nil {
		return cmid.Params{}, err
	}
	if err := r.needQP(ctx, r.options.QP); err != nil {
		return cmid.Params{}, err
	}
	o, ece := r.options, r.qp.ECE()
	reads, serves, err := o.depths(r.qp.PD().Device())
	return cmid.Params{
		PrivateData: privateData, QP: uint32(r.qp.Number()), SRQ: r.qp.Config().SRQ != nil,
		ReadDepth: reads, ResponderDepth: serves,
		Retries: uint8(count(o.Retries, defaultRetries)), RNRRetries: uint8(count(o.RNRRetries, defaultRNRRetries)),
		ECEVendor: ece.Vendor, ECEOptions: ece.Options,
	}, err
}
