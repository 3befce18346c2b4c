package uverbs

import (
	"cmp"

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
func (qp *QP) Bind(wr BindWR) (Remote, error) { return qp.BindList(wr) }

// BindList is [QP.Bind] for a [WindowList], which exposes wr.Slice followed by more. Empty
// slices are skipped. It allocates only when more binds of the window are outstanding than ever before.
func (qp *QP) BindList(wr BindWR, more ...Slice) (Remote, error) {
	s := &qp.send
	s.lock()
	defer s.unlock()
	defer func() { clear(s.binding); s.binding = s.binding[:0] }()
	_, why := s.fit(1)
	if why == accepted {
		why = qp.admitBind(wr, more)
	}
	if why != accepted {
		return Remote{}, s.refuse(why)
	}

	mw := wr.Window
	change := mw.beginBind(s.binding)
	if mw.kind == WindowType2 {
		change.through = qp
	}
	bind := driver.Bind{
		Type2: mw.kind == WindowType2, List: mw.kind == WindowList, Flags: driver.SendFlags(wr.Flags),
		OldKey: uint32(stepKey(change.key, -1)), NewKey: uint32(change.key), Access: uint32(wr.Access & windowAccess),
	}
	remote := Remote{Key: change.key, Access: NoAccess}
	if !bind.List {
		remote.Addr = wr.Slice.addr
	}
	for _, slice := range s.binding {
		remote.Len, remote.Access = remote.Len+slice.length, wr.Access.granted()
	}

	s.receipts[s.slot(s.head)] = receipt{id: wr.ID, next: s.head + 1, op: OpBind, flags: uint8(wr.Flags), first: mw.tag}
	s.watchWindow(s.slot(s.head), change)
	if s.advance([]SendWR{{Flags: wr.Flags}}) {
		bind.Flags &^= driver.Unsignaled
	}
	race.ToDevice()
	return remote, s.refuse(s.rang(qp.provider.PostBind(bind, driver.Lend[driver.Slice](s.binding))))
}

// admitBind gathers in the queue's binding the slices that are not empty.
func (qp *QP) admitBind(wr BindWR, more []Slice) reason {
	s := &qp.send
	switch {
	case !qp.config.Windows:
		return refusedNoWindows
	case wr.Window == nil, wr.Access&^(windowAccess|NoAccess) != 0:
		return refusedBind
	case wr.Access&RemoteAtomic != 0 && !qp.res.dev.Supports(FeatureAtomics):
		return refusedLacking + reason(OpFetchAdd)
	}
	why := s.admitBound(&wr, wr.Slice)
	for i := 0; why == accepted && i < len(more); i++ {
		why = s.admitBound(&wr, more[i])
	}
	if why == accepted && len(s.binding) == 0 && wr.Window.kind != WindowType1 {
		return refusedBind
	}
	return cmp.Or(s.allows(wr.Window.permit.Load(), 0), why)
}

func (s *sendQueue) admitBound(wr *BindWR, slice Slice) reason {
	const maxLength = 1 << 31
	var need permit
	if wr.Access&modifying != 0 {
		need = permitWrite
	}
	switch {
	case slice.length == 0:
		return accepted
	case len(s.binding) == cap(s.binding), wr.Window.kind != WindowList && (len(s.binding) != 0 || wr.Slice.length == 0):
		return refusedList
	case slice.length > maxLength, slice.mr.access&WindowBind == 0:
		return refusedBind
	}
	s.binding = append(s.binding, slice)
	return s.allows(slice.mr.permit.Load(), need)
}

// beginBind gives the window its next key, and has it hold the regions.
func (mw *MW) beginBind(slices []Slice) windowChange {
	mw.mu.Lock()
	defer mw.mu.Unlock()
	change := windowChange{window: mw, key: stepKey(mw.key, 1), number: mw.binds + 1}
	if last := len(mw.lists) - 1; last >= 0 {
		change.list, mw.lists = mw.lists[last], mw.lists[:last]
	} else if mw.kind == WindowList {
		change.list = make([]*MR, 0, mw.res.dev.attr.MaxBindSGEs)
	}
	mw.key, mw.binds = change.key, change.number
	for _, slice := range slices {
		slice.mr.res.hold(mw.res.name)
		if change.list != nil {
			change.list = append(change.list, slice.mr)
		} else {
			change.region = slice.mr
		}
	}
	return change
}

// watchWindow has change applied when the request in slot retires.
func (s *sendQueue) watchWindow(slot uint32, change windowChange) {
	s.cq.lock()
	defer s.cq.unlock()
	s.changes[slot] = change
	s.watch(slot)
}
