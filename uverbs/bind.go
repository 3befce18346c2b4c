package uverbs

import (
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/race"
)

// BindWR is a request to bind a window.
type BindWR struct {
	_ struct{}
	// ID comes back in the request's completion.
	ID     uint64
	Flags  SendFlags
	Window *MW
	// Slice is the memory to expose, up to 2 GiB of a region with [WindowBind].
	// The region stays in use until the window is closed, or until the completion
	// that invalidates or rebinds it is polled.
	Slice Slice
	// Access is any of RemoteWrite, RemoteRead and RemoteAtomic, whatever the
	// region itself grants peers. Writing needs a region with LocalWrite.
	Access Access
}

// Bind posts a request to bind a window, on a QP created with Windows, and returns
// the range for the peer. That is valid for whatever is posted next, so it can be
// sent without waiting for the bind's completion.
func (qp *QP) Bind(wr BindWR) (Remote, error) {
	s := &qp.send
	s.lock()
	defer s.unlock()
	_, why := s.fit(1)
	if why == accepted {
		why = qp.admitBind(wr)
	}
	if why != accepted {
		return Remote{}, s.refuse(why)
	}

	mw := wr.Window
	mw.mu.Lock()
	mw.key, mw.binds = stepKey(mw.key, 1), mw.binds+1
	change := windowChange{window: mw, key: mw.key, number: mw.binds}
	mw.mu.Unlock()
	if mw.kind == WindowType2 {
		change.through = qp
	}
	bind := driver.Bind{
		Type2: mw.kind == WindowType2, Flags: driver.SendFlags(wr.Flags), OldKey: uint32(stepKey(change.key, -1)), NewKey: uint32(change.key),
		Addr: wr.Slice.addr, Len: wr.Slice.length, Access: uint32(wr.Access & windowAccess),
	}
	remote := Remote{Addr: bind.Addr, Len: bind.Len, Key: change.key, Access: NoAccess}
	if bind.Len != 0 {
		change.region, bind.LKey, remote.Access = wr.Slice.mr, wr.Slice.mr.region.LKey, wr.Access.granted()
		change.region.res.hold(mw.res.name)
	}

	s.receipts[s.slot(s.head)] = receipt{id: wr.ID, next: s.head + 1, op: OpBind, flags: uint8(wr.Flags), first: mw.tag}
	s.watchWindow(s.slot(s.head), change)
	if s.advance([]SendWR{{Flags: wr.Flags}}) {
		bind.Flags &^= driver.Unsignaled
	}
	race.ToDevice()
	return remote, s.refuse(s.rang(qp.provider.PostBind(bind)))
}

func (qp *QP) admitBind(wr BindWR) reason {
	const maxWindow = 1 << 31
	s, length := &qp.send, wr.Slice.length
	switch {
	case !qp.config.Windows:
		return refusedNoWindows
	case wr.Window == nil, wr.Access&^(windowAccess|NoAccess) != 0, length > maxWindow,
		length == 0 && wr.Window.kind == WindowType2, length != 0 && wr.Slice.mr.access&WindowBind == 0:
		return refusedBind
	case wr.Access&RemoteAtomic != 0 && !qp.res.dev.Supports(FeatureAtomics):
		return refusedLacking + reason(OpFetchAdd)
	}
	if why := s.allows(wr.Window.permit.Load(), 0); why != accepted || length == 0 {
		return why
	}
	var need permit
	if wr.Access&modifying != 0 {
		need = permitWrite
	}
	return s.allows(wr.Slice.mr.permit.Load(), need)
}

// watchWindow has change applied when the request in slot retires.
func (s *sendQueue) watchWindow(slot uint32, change windowChange) {
	s.cq.lock()
	defer s.cq.unlock()
	s.changes[slot] = change
	s.watch(slot)
}
