package cm

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/throttle"
	"github.com/goverbs/goverbs/uverbs"
)

// binding is a place with the objects that were made for it.
type binding struct {
	place
	closing *ending
	// turn is a lock that a context can stop waiting for. It guards the objects, and changes of ID.
	turn chan struct{}
	// pd is on the shared device, and keeps it open. It and cq are ours, or nil.
	pd *uverbs.PD
	cq *uverbs.CQ
	qp *uverbs.QP
	// answered, if set, is closed when the kernel's part in a handshake is over.
	answered chan struct{}
}

func newBinding(p place) *binding {
	return &binding{place: p, closing: newEnding(), turn: make(chan struct{}, 1)}
}

func (b *binding) fail(op string, err error) error {
	return fail(op, cmp.Or(b.remote, b.local).String(), err)
}

func (b *binding) sharedDevice() (dev *uverbs.Device, err error) {
	err = b.control(context.Background(), func() error {
		if err := b.needPD(); err != nil {
			return err
		}
		dev = b.pd.Device()
		return nil
	})
	return dev, b.fail("open device for", err)
}

func (b *binding) newQP(pd *uverbs.PD, config uverbs.QPConfig) (qp *uverbs.QP, err error) {
	err = b.control(context.Background(), func() error {
		if b.qp != nil {
			return invalid.Errorf("it has a QP already")
		}
		err = b.createQP(pd, config)
		qp = b.qp
		return err
	})
	return qp, b.fail("create QP for", err)
}

// needQP creates the QP if there is none.
func (b *binding) needQP(ctx context.Context, config uverbs.QPConfig) error {
	return b.control(ctx, func() error {
		if b.qp != nil {
			return nil
		}
		return b.fail("create QP for", b.createQP(nil, config))
	})
}

// control runs calls that set up the binding's objects. It gives up waiting for its
// turn if ctx ends or the binding is closed.
func (b *binding) control(ctx context.Context, call func() error) (err error) {
	ctx, cancel := b.closing.limit(ctx)
	defer cancel()
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
		err = b.closing.cause()
		if err == nil {
			err = throttle.Do(ctx, call)
		}
	case <-ctx.Done():
		err = ctx.Err()
	}
	if errors.Is(err, context.Canceled) {
		return cmp.Or(b.closing.cause(), err)
	}
	return err
}

// undo runs calls that stop or release the binding's objects.
func (b *binding) undo(call func() error) error {
	b.turn <- struct{}{}
	defer func() { <-b.turn }()
	return throttle.Undo(call)
}

func (b *binding) needPD() (err error) {
	if b.pd == nil {
		b.pd, err = b.newSharedPD()
	}
	if err != nil {
		// The kernel sends a request no event when its device goes.
		if _, gone := b.id.Binding(); errors.Is(gone, cmid.ErrRemoved) {
			return gone
		}
	}
	return err
}

func (b *binding) createQP(pd *uverbs.PD, config uverbs.QPConfig) (err error) {
	r := b.required
	switch {
	case pd != nil && !b.isOn(pd.Device().Info()):
		return invalid.Errorf("the PD is on %q, but the address uses the device with index %d", pd.Device().Name(), b.device.Index)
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
		cq, err = pd.Device().NewCQ(uverbs.CQConfig{Depth: safeDepth(config), SingleOwner: config.SingleOwner})
		if err != nil {
			return err
		}
		config.SendCQ = cq
	}
	qp, err := pd.NewQP(config)
	if err == nil && b.space == cmid.Datagram {
		err = qp.Activate()
	}
	if err != nil {
		return errors.Join(err, release(qp), release(cq))
	}
	b.cq, b.qp = cq, qp
	return nil
}

// safeDepth is the size of a CQ that holds all of a QP's completions.
func safeDepth(config uverbs.QPConfig) int {
	receives := cmp.Or(config.RecvDepth, driver.DefaultDepth)
	if config.SRQ != nil {
		receives = config.SRQ.Config().Depth
	}
	// A negative depth must reach NewQP, whose error names the field.
	return max(cmp.Or(config.SendDepth, driver.DefaultDepth), 1) + max(receives, 1)
}

// close destroys the QP before the ID, so that a peer which hears of the end can
// rely on it. It may be called again.
func (b *binding) close() error {
	b.closing.end(net.ErrClosed)
	return b.undo(func() error {
		if b.awaitsAnswer() {
			if !b.qp.Config().SingleOwner {
				return b.closeLater()
			}
			<-b.answered // Closing polls the CQs, which only their owner may.
		}
		return errors.Join(release(b.qp), release(b.cq), release(b.pd), b.id.Close())
	})
}

func (b *binding) awaitsAnswer() bool {
	select {
	case <-b.answered:
		return false
	default:
		return b.answered != nil
	}
}

// closeLater leaves the closing until a handshake is over. Failing the QP flushes its
// receives at once, and keeps a late answer from making a connection.
func (b *binding) closeLater() error {
	go func() {
		<-b.answered
		_ = b.close() // Nobody is left to tell.
	}()
	return b.qp.Fail(net.ErrClosed)
}

// renew replaces the ID with a new one, and keeps the objects.
func (b *binding) renew(ctx context.Context) error {
	return b.control(ctx, func() error {
		id, err := newID(b.space, b.local.Addr(), b.remote.Addr())
		if err != nil {
			return err
		}
		old := b.id
		b.id = id
		return old.Close()
	})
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
	err := object.Close()
	if errors.Is(err, uverbs.ErrInUse) {
		return nil
	}
	return err
}
