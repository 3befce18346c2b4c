package uverbs

import (
	"fmt"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// WindowType is the kind of a memory window.
type WindowType uint8

// The kinds of window.
const (
	// WindowType1 serves the peers of every QP in its PD. A bind replaces the
	// last one, and a bind to an empty slice revokes it.
	WindowType1 WindowType = 1
	// WindowType2 serves only the peer of the QP that bound it. It must be
	// invalidated, from either end, before it is bound again.
	WindowType2 WindowType = 2
	// WindowList shows the slices of a [QP.BindList] as one range from address zero, to the
	// peers of every QP in its PD. A bind replaces the last one, and either end can invalidate it.
	WindowList WindowType = 3
)

func (t WindowType) name() string {
	return nameOf([]string{"", "type 1", "type 2", "list"}, "WindowType", t)
}

// MW is a memory window: a key for part of a region, which can be granted and
// revoked at the speed of a post. It is safe for concurrent use.
//
// rxe does not enforce a window's bounds: its key reaches the whole region.
type MW struct {
	kind   WindowType
	permit atomicPermit
	tag    tag
	pd     *PD
	res    resource
	// inBound is its place among the windows bound through a QP.
	inBound link[*MW]

	mu sync.Mutex
	// key is that of the last bind posted, which binds counts.
	key   RKey
	binds uint32
	// bound is the last bind that succeeded. It holds its region until revoked.
	bound windowChange
	// revoked is the number of the last bind that was invalidated, which may be
	// polled before the bind's own completion is.
	revoked uint32
	// abandoned changes hold their regions for as long as the window exists.
	abandoned []windowChange
	// lists has a WindowList's room for the regions of further binds.
	lists [][]*MR
}

// The low byte of a window's key changes with each bind.
const keyVariant RKey = 0xff

func stepKey(k RKey, n int) RKey { return k&^keyVariant | (k+RKey(n))&keyVariant }

// NewMW creates an unbound memory window.
func (pd *PD) NewMW(kind WindowType) (*MW, error) {
	d := pd.res.dev
	mw := &MW{kind: kind, pd: pd}
	mw.res.init(d, mw, "window", &pd.res)
	mw.permit.Store(uint64(pd.permit()))
	err := mw.res.create("create window", func() error {
		feature, known := map[WindowType]Features{WindowType1: FeatureWindowType1, WindowType2: FeatureWindowType2, WindowList: FeatureWindowList}[kind]
		if !known {
			return invalid.Errorf("the window type is %d, not 1, 2 or WindowList", kind)
		}
		if err := d.require(feature); err != nil {
			return err
		}
		config := driver.MWConfig{PD: pd.provider, Type2: kind != WindowType1, List: kind == WindowList}
		// One is for the bind in force, and one for the next.
		for i := 0; config.List && i < 2; i++ {
			mw.lists = append(mw.lists, make([]*MR, 0, d.attr.MaxBindSGEs))
		}
		if err := d.provider.NewMW(config, mw.res.creating(mw.createInKernel)); err != nil {
			return err
		}
		mw.tag, mw.res.name = pd.uses.newTag(), fmt.Sprintf("window %#x", uint32(mw.key))
		d.ledger.mu.Lock()
		defer d.ledger.mu.Unlock()
		d.ledger.windows[mw.key&^keyVariant] = mw
		return nil
	})
	if err != nil {
		return nil, err
	}
	return mw, nil
}

func (mw *MW) createInKernel(data kernel.DriverData) (driver.Reply, error) {
	response, err := mw.res.dev.kernel.AllocMW(abi.AllocMW{PDHandle: uint32(mw.pd.res.handle), MWType: uint8(min(mw.kind, WindowType2))}, data)
	mw.key = RKey(response.Rkey)
	return driver.Reply{Handle: kernel.Handle(response.MWHandle)}, err
}

// Close revokes and destroys the window. It returns [ErrInUse] while a bind of it
// is uncompleted.
func (mw *MW) Close() error { return mw.res.close() }

func (mw *MW) shut() {
	mw.permit.Store(0)
	mw.pd.uses.holdWhileQueued(&mw.res, mw.tag)
}

func (mw *MW) destroy() error { return mw.res.dev.kernel.DestroyMW(mw.res.handle) }

func (mw *MW) free() {
	mw.pd.uses.freeTag(mw.tag)
	mw.mu.Lock()
	defer mw.mu.Unlock()
	mw.replace(windowChange{})
	for _, change := range mw.abandoned {
		change.letGo()
	}
	l := &mw.res.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	if fixed := mw.key &^ keyVariant; l.windows[fixed] == mw {
		delete(l.windows, fixed)
	}
}

// windowChange is what a request does to a window: make the bind with the given
// number, or invalidate it.
type windowChange struct {
	// window is nil for the invalidation of a key that no window has.
	window *MW
	// region, or for a WindowList those in list, are held from the post on.
	region *MR
	list   []*MR
	// through is set for the bind of a type 2 window.
	through     *QP
	key         RKey
	number      uint32
	invalidates bool
}

// invalidation finds the newest bind that has key. Keys repeat, so this must
// happen before later binds are posted.
func (d *Device) invalidation(key RKey) windowChange {
	d.ledger.mu.Lock()
	mw := d.ledger.windows[key&^keyVariant]
	d.ledger.mu.Unlock()
	if mw == nil {
		return windowChange{}
	}
	mw.mu.Lock()
	defer mw.mu.Unlock()
	return windowChange{window: mw, number: mw.binds - uint32((mw.key-key)&keyVariant), invalidates: true}
}

func (c windowChange) holds(mr *MR) bool { return c.region == mr || slices.Contains(c.list, mr) }

// letGo runs under the window's mutex.
func (c windowChange) letGo() {
	if c.region != nil {
		c.region.res.letGo()
	}
	if c.list != nil {
		for _, mr := range c.list {
			mr.res.letGo()
		}
		clear(c.list)
		c.window.lists = append(c.window.lists, c.list[:0])
	}
}

func (c windowChange) apply(succeeded bool) {
	switch {
	case c.window == nil:
	case !c.invalidates:
		c.window.endBind(c, succeeded)
	case succeeded:
		c.window.invalidated(c.number)
	}
}

// abandon gives up on learning the outcome. The caller closes the window.
func (mw *MW) abandon(change windowChange) {
	mw.mu.Lock()
	defer mw.mu.Unlock()
	mw.abandoned = append(mw.abandoned, change)
}

func (mw *MW) replace(bind windowChange) {
	mw.bound.letGo()
	mw.bound = bind
	l := &mw.res.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	mw.inBound.leave()
	if bind.through != nil {
		bind.through.bound.push(&mw.inBound, mw)
	}
}

func (mw *MW) endBind(bind windowChange, succeeded bool) {
	mw.mu.Lock()
	defer mw.mu.Unlock()
	if succeeded && (mw.kind == WindowType1 || int32(bind.number-mw.revoked) > 0) {
		mw.replace(bind)
		return
	}
	bind.letGo()
	// The device still has the key from before the first bind that failed.
	if !succeeded && int32(mw.binds-bind.number) >= 0 {
		mw.key, mw.binds = stepKey(bind.key, -1), bind.number-1
	}
}

func (mw *MW) invalidated(number uint32) {
	mw.mu.Lock()
	defer mw.mu.Unlock()
	if int32(number-mw.revoked) > 0 {
		mw.revoked = number
	}
	if int32(number-mw.bound.number) >= 0 {
		mw.replace(windowChange{})
	}
}

// closeWindows closes the type 2 windows that are bound through a closing QP. No
// other QP could invalidate them, and rxe cannot destroy the QP while they exist.
func (qp *QP) closeWindows() {
	l := &qp.res.dev.ledger
	l.mu.Lock()
	bound := slices.Collect(qp.bound.all())
	l.mu.Unlock()
	for _, mw := range bound {
		_ = mw.Close()
	}
}
