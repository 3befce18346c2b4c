package cm

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"sync"

	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/throttle"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// place is an ID whose device is known.
type place struct {
	id            *ucma.ID
	local, remote netip.AddrPort
	device        netlink.DeviceIndex
	// required has the fields of the QP's configuration that the ID decides.
	required uverbs.QPConfig
}

func locate(id *ucma.ID) (place, error) {
	transport := uverbs.RC
	if id.Space() == ucma.Datagram {
		transport = uverbs.UD
	}
	bound, err := id.Binding()
	if err != nil {
		return place{}, err
	}
	if bound.Port == 0 {
		return place{}, invalid.Errorf("the address must be one of an RDMA device, not a wildcard")
	}
	attr, err := id.QPAttr(ucma.Init)
	p := place{
		id: id, device: netlink.DeviceIndex(bound.Device),
		required: uverbs.QPConfig{Type: transport, Port: bound.Port, PKeyIndex: int(attr.PkeyIndex), QKey: uverbs.QKey(attr.Qkey)},
	}
	p.local, p.remote = addresses(bound)
	return p, err
}

// binding is a place with the objects that were made for it.
type binding struct {
	place
	mu     sync.Mutex
	closed bool
	// pd is on the shared device, and keeps it open. It and cq are ours, or nil.
	pd *uverbs.PD
	cq *uverbs.CQ
	qp *uverbs.QP
}

func (b *binding) fail(op string, err error) error {
	return fail(op, cmp.Or(b.remote, b.local).String(), err)
}

func (b *binding) openDevice() (dev *uverbs.Device, err error) {
	err = b.control(func() error {
		if err = b.needPD(); err == nil {
			dev = b.pd.Device()
		}
		return err
	})
	return dev, b.fail("open device for", err)
}

func (b *binding) newQP(pd *uverbs.PD, config uverbs.QPConfig) (qp *uverbs.QP, err error) {
	err = b.control(func() error {
		if b.qp != nil {
			return invalid.Errorf("it has a QP already")
		}
		err = b.createQP(pd, config)
		qp = b.qp
		return err
	})
	return qp, b.fail("create QP for", err)
}

// control runs control calls on the binding's objects, unless it is closed.
func (b *binding) control(call func() error) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return net.ErrClosed
	}
	return throttle.Do(context.Background(), call)
}

func (b *binding) needPD() (err error) {
	if b.pd == nil {
		b.pd, err = newSharedPD(b.device)
	}
	if err != nil {
		// The kernel sends a request no event when its device goes.
		if _, gone := b.id.Binding(); errors.Is(gone, ucma.ErrRemoved) {
			return gone
		}
	}
	return err
}

func (b *binding) createQP(pd *uverbs.PD, config uverbs.QPConfig) (err error) {
	r := b.required
	switch {
	case pd != nil && !isDevice(pd.Device(), b.device):
		return invalid.Errorf("the PD is on %q, but the address uses the device with index %d", pd.Device().Name(), b.device)
	case cmp.Or(config.Type, r.Type) != r.Type:
		return invalid.Errorf("Type is %v, not %v", config.Type, r.Type)
	case cmp.Or(config.Port, r.Port) != r.Port:
		return invalid.Errorf("Port is %d, but the address uses port %d", config.Port, r.Port)
	case pd == nil:
		if err := b.needPD(); err != nil {
			return err
		}
		pd = b.pd
	}
	config.Type, config.Port, config.PKeyIndex, config.QKey = r.Type, r.Port, r.PKeyIndex, r.QKey

	var cq *uverbs.CQ
	if config.SendCQ == nil && config.RecvCQ == nil {
		if cq, err = pd.Device().NewCQ(uverbs.CQConfig{Depth: safeDepth(config), SingleOwner: config.SingleOwner}); err != nil {
			return err
		}
		config.SendCQ = cq
	}
	qp, err := pd.NewQP(config)
	if err == nil && r.Type == uverbs.UD {
		if err = qp.Activate(); err != nil {
			err = errors.Join(err, qp.Close())
		}
	}
	if err != nil {
		return errors.Join(err, release(cq))
	}
	b.cq, b.qp = cq, qp
	return nil
}

// safeDepth is the size of a CQ that holds all of a QP's completions.
func safeDepth(config uverbs.QPConfig) int {
	const defaultDepth = 128
	receives := cmp.Or(config.RecvDepth, defaultDepth)
	if config.SRQ != nil {
		receives = config.SRQ.Config().Depth
	}
	// A negative depth is for NewQP to name.
	return max(cmp.Or(config.SendDepth, defaultDepth), 1) + max(receives, 1)
}

// close destroys the QP first, so that a peer which hears of the end can rely on it.
func (b *binding) close() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.closed {
		return nil
	}
	b.closed = true
	err := throttle.Undo(func() error { return errors.Join(release(b.qp), release(b.cq), release(b.pd)) })
	return errors.Join(err, b.id.Close())
}

// release closes an object if there is one. One that is in use goes with its last user.
func release[T interface {
	comparable
	io.Closer
}](object T) error {
	var none T
	if object == none {
		return nil
	}
	if err := object.Close(); !errors.Is(err, uverbs.ErrInUse) {
		return err
	}
	return nil
}
