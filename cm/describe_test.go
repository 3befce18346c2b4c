package cm_test

import (
	"fmt"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/uverbs"
)

func TestString(t *testing.T) {
	h, ctx := setUp(t), patient(t)
	want := func(object any, format string, args ...any) {
		t.Helper()
		equal(t, fmt.Sprintf("%%+v of a %T", object), fmt.Sprintf("%+v", object), fmt.Sprintf(format, args...))
	}
	l := h.listen(t, cm.Options{})
	route := keep(cm.Resolve(ctx, l.Addr().String(), cm.Options{}))(t)
	from, to := route.LocalAddr(), l.Addr()
	client, server := join(t, l, route, func(r *cm.Request) { want(r, "request from %v to %v", from, to) })
	check(t, client.Close())
	want(l, "listener at %v", to)
	want(route, "route from %v to %v", from, to)
	want(client, "connection from %v to %v", from, to)
	want(server, "connection from %v to %v", to, from)

	s := h.with(t, uverbs.FeatureUD).station(t, cm.Options{})
	service := fmt.Sprint("datagram service at ", s.LocalAddr())
	want(s.UDConn, "%s", service)
	want(must(s.Join(ctx, groupAddr, cm.JoinOptions{}))(t), "group %v of %s", groupAddr, service)
	asked := s.ask(ctx, s.LocalAddr().String(), nil)
	lookup := must(s.Next(ctx))(t)
	want(lookup, "lookup from %v of %s", lookup.RemoteAddr(), service)
	check(t, lookup.Accept(nil))
	check(t, must(asked())(t).to.AH.Close())
}
