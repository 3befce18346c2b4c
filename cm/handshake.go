package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// pending is a connection that has not been made yet.
type pending struct {
	binding
	options Options
	// started says that the handshake has begun, and settled that the binding has
	// been closed or has passed to a Conn.
	started, settled atomic.Bool
}

// LocalAddr returns this end's address.
func (r *pending) LocalAddr() netip.AddrPort { return r.local }

// RemoteAddr returns the peer's address.
func (r *pending) RemoteAddr() netip.AddrPort { return r.remote }

// DevicePort returns the device and its port, without opening the device.
func (r *pending) DevicePort() (device netlink.DeviceIndex, port int) {
	return r.device, r.required.Port
}

// Device returns the shared device, from which to make a PD, CQs or an SRQ.
// Do not close it; the package's documentation says how long it stays open.
func (r *pending) Device() (*uverbs.Device, error) { return r.openDevice() }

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
	if r.settled.Swap(true) {
		return nil
	}
	return r.fail("close", r.close())
}

// conclude runs the one handshake that r is good for. That returns the peer's
// private data, and with ErrDisconnected it has succeeded too.
func (r *pending) conclude(op string, handshake func() ([]byte, error)) (*Conn, error) {
	if r.started.Swap(true) {
		return nil, r.fail(op, net.ErrClosed)
	}
	privateData, err := handshake()
	if err != nil && !errors.Is(err, ErrDisconnected) {
		return nil, r.fail(op, withCleanup(r.blameRemoval(err), r.Close()))
	}
	if r.settled.Swap(true) {
		return nil, r.fail(op, net.ErrClosed)
	}
	return newConn(&r.binding, privateData, err != nil), nil
}

// blameRemoval corrects what the kernel says between the start of a device's
// removal and the moment that it has destroyed the ID.
func (r *pending) blameRemoval(err error) error {
	if errors.Is(err, syscall.EINVAL) || errors.Is(err, errAbandoned) {
		if _, missing := findDevice(r.device); errors.Is(missing, uverbs.ErrNoDevice) {
			return uverbs.ErrDeviceRemoved
		}
	}
	return err
}

// withCleanup keeps err first, and as it is if cleaning up went well.
func withCleanup(err, cleanup error) error {
	if cleanup == nil {
		return err
	}
	return fmt.Errorf("%w; also %s", err, cleanup.Error())
}

// await waits for an event of the given type, or one that rules it out.
func await(ctx context.Context, id *ucma.ID, want ucma.EventType) (ucma.Event, error) {
	for {
		event, err := id.Next(ctx)
		if err == nil {
			err = failure(event)
		}
		if err != nil || event.Type == want {
			return event, err
		}
	}
}

// awaitFailure waits for an event that only listeners get, and so for an error.
func awaitFailure(id *ucma.ID) error {
	_, err := await(context.Background(), id, ucma.ConnectRequest)
	return err
}

// offer creates the QP if the caller has not, and returns what this end proposes.
func (r *pending) offer(privateData []byte) (params ucma.Params, err error) {
	err = r.control(func() error {
		if r.qp != nil {
			return nil
		}
		return r.createQP(nil, r.options.QP)
	})
	if err != nil {
		return params, r.fail("create QP for", err)
	}
	o, limits, ece := r.options, r.qp.PD().Device().Attr(), r.qp.ECE()
	params = ucma.Params{
		PrivateData: privateData, QP: uint32(r.qp.Number()), SRQ: r.qp.Config().SRQ != nil,
		Retries: uint8(count(o.Retries, defaultRetries)), RNRRetries: uint8(count(o.RNRRetries, defaultRNRRetries)),
		ECEVendor: ece.Vendor, ECEOptions: ece.Options,
	}
	if params.ReadDepth, err = depth("ReadDepth", o.ReadDepth, limits.MaxReadDepth); err == nil {
		params.ResponderDepth, err = depth("ResponderDepth", o.ResponderDepth, limits.MaxResponderDepth)
	}
	return params, err
}

// bringUp moves the QP to RTS, which the kernel leaves to its owner. Depths are
// what the peer has asked for, within our offer.
func (r *pending) bringUp(offer ucma.Params, ece *uverbs.ECE) error {
	var attrs [ucma.RTS + 1]*abi.QPAttr
	for state := ucma.Init; state <= ucma.RTS; state++ {
		var err error
		if attrs[state], err = r.id.QPAttr(state); err != nil {
			return explainAbandoned(err)
		}
	}
	initial, rtr, rts, o := attrs[ucma.Init], attrs[ucma.RTR], attrs[ucma.RTS], r.options
	return r.control(func() error {
		path, err := decodePath(r.qp.PD().Device(), rtr.AHAttr)
		if err != nil {
			return err
		}
		for _, change := range []uverbs.QPChange{{
			State: uverbs.StateInit, PKeyIndex: new(int(initial.PkeyIndex)), ECE: ece,
		}, {
			State: uverbs.StateRTR, Path: &path, MTU: new(mtuUnit << rtr.PathMTU),
			PeerQP: new(uverbs.QPN(rtr.DestQPNum)), RecvPSN: new(uverbs.PSN(rtr.RQPSN)),
			ResponderDepth: new(int(min(rtr.MaxDestRdAtomic, offer.ResponderDepth))),
			RNRTimer:       new(cmp.Or(o.RNRTimer, defaultRNRTimer)),
		}, {
			State: uverbs.StateRTS, SendPSN: new(uverbs.PSN(rts.SQPSN)),
			ReadDepth:  new(int(min(rts.MaxRdAtomic, offer.ReadDepth))),
			AckTimeout: new(cmp.Or(o.AckTimeout, decodeAckTimeout(rts.Timeout))),
			Retries:    new(count(o.Retries, int(rts.RetryCnt))), RNRRetries: new(count(o.RNRRetries, int(rts.RNRRetry))),
		}} {
			if err := r.qp.Modify(change); err != nil {
				return err
			}
		}
		return nil
	})
}

// explainAbandoned translates the kernel's answer to a command that the
// connection's state no longer allows.
func explainAbandoned(err error) error {
	if errors.Is(err, syscall.EINVAL) {
		return errAbandoned
	}
	return err
}

var errAbandoned = fmt.Errorf("the peer has given up: %w", syscall.ECONNABORTED)

// mtuUnit is half the smallest MTU, whose code is 1.
const mtuUnit uverbs.MTU = 128

func decodeAckTimeout(code uint8) time.Duration {
	if code == 0 {
		return uverbs.Forever
	}
	return ackTimeoutUnit << code
}

func decodePath(dev *uverbs.Device, attr abi.AHAttr) (uverbs.Path, error) {
	path := uverbs.Path{
		Port: int(attr.PortNum), LID: uverbs.LID(attr.DLID), ServiceLevel: attr.SL, PathBits: attr.SrcPathBits, StaticRate: uverbs.Rate(attr.StaticRate),
	}
	if attr.IsGlobal == 0 {
		return path, nil
	}
	grh := attr.GRH
	path.Global, path.GID = true, grh.DGID
	path.TrafficClass, path.FlowLabel, path.HopLimit = grh.TrafficClass, grh.FlowLabel, grh.HopLimit
	table, err := dev.GIDs(path.Port)
	if err != nil {
		return path, err
	}
	i := slices.IndexFunc(table, func(e uverbs.GIDEntry) bool { return e.Index == int(grh.SGIDIndex) })
	if i < 0 {
		return path, fmt.Errorf("%w: the source address has been removed from port %d", uverbs.ErrNoGID, path.Port)
	}
	path.Source = table[i]
	return path, nil
}
