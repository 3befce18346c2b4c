package interop

import (
	"net/netip"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// dial gives e its QP, and connects that through package cm to one that librdmacm accepts with.
func (e *goEnd) dial(theirs *cEnd) {
	t, ctx := e.t, rdmatest.Context(e.t)
	host := testenv.Addr(t)
	theirs.put("pick_up", 0)
	theirs.putBytes(host.AsSlice())
	at := netip.AddrPortFrom(host, uint16(theirs.number(theirs.answer()[0])))
	route := rdmatest.Must(cm.Resolve(ctx, at.String(), cm.Options{}))(t)
	defer route.Close()
	e.QP = rdmatest.Must(route.NewQP(e.PD, e.config))(t)
	e.keep(rdmatest.Must(route.Connect(ctx, nil))(t))
	theirs.answer()
}

// accept is dial the other way round.
func (e *goEnd) accept(theirs *cEnd) {
	t, ctx := e.t, rdmatest.Context(e.t)
	listener := rdmatest.Must(cm.Listen(netip.AddrPortFrom(testenv.Addr(t), 0).String(), cm.Options{}))(t)
	defer listener.Close()
	theirs.put("dial", uint64(listener.Addr().Port()))
	theirs.putBytes(listener.Addr().Addr().AsSlice())
	theirs.flush()
	request := rdmatest.Must(listener.Next(ctx))(t)
	defer request.Close()
	e.QP = rdmatest.Must(request.NewQP(e.PD, e.config))(t)
	e.keep(rdmatest.Must(request.Accept(ctx, nil))(t))
	theirs.answer()
}

func (e *goEnd) keep(conn *cm.Conn) {
	e.t.Cleanup(func() { rdmatest.Check(e.t, conn.Close()) })
}
