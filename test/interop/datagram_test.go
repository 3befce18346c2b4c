package interop

import (
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

var marked = route{global: true, trafficClass: 0x68, flowLabel: 0x12345, hopLimit: 33, serviceLevel: 5}

func (b bench) testDatagrams(t *testing.T) {
	b.need(t, uverbs.FeatureUD)
	t.Run("default", b.datagrams)
	if b.efa {
		return // Its paths have no marks.
	}
	b.via = marked
	t.Run("marked", b.datagrams)
	if !b.ethernet {
		return
	}
	t.Run("IPv6", func(t *testing.T) {
		gids := rdmatest.Must(b.dev.GIDs(1))(t)
		i := slices.IndexFunc(gids, func(e uverbs.GIDEntry) bool {
			return e.Type == uverbs.GIDTypeRoCEv2 && e.GID.Addr().Is6() && e.GID.Addr().IsGlobalUnicast()
		})
		if i < 0 {
			need.RoCE.Skip(t, "with a routable IPv6 address")
		}
		b.peer = startPeer(t, b.dev, gids[i])
		b.datagrams(t)
	})
}

func (b bench) datagrams(t *testing.T) {
	port := rdmatest.Must(b.dev.Port(1))(t)
	global := !b.efa && (b.ethernet || b.via.global || port.GRHRequired)
	header := uverbs.GRH{
		Source: b.source.GID, Destination: b.source.GID, UDP: b.source.Type == uverbs.GIDTypeRoCEv2,
		TrafficClass: b.via.trafficClass, FlowLabel: b.via.flowLabel, HopLimit: b.via.hops(),
	}
	if header.UDP && header.Source.Addr().Is4() {
		header.FlowLabel = 0 // IPv4 has none.
	}
	if b.rxe() {
		// rxe_net.c sends no label, and the kernel puts the route's hop limit in
		// place of the path's (ib_resolve_unicast_gid_dmac).
		header.FlowLabel, header.HopLimit = 0, route{}.hops()
	}
	headerRoom := span{40000, uverbs.GRHLen}
	b.eachWay(t, plain(uverbs.UD), func(t *testing.T, from, to *side) {
		into := []span{room[0], room[2]}[len(room)-len(to.room):]
		for _, r := range b.requests(from, uverbs.OpSend, uverbs.OpSendImm) {
			to.recv(request{id: recvID, spans: append([]span{headerRoom}, into...)})
			from.do(r)
			want := arrival(r)
			want.Len += uverbs.GRHLen
			want.SourceQP = from.qp
			if global {
				want.Flags |= uverbs.HasGRH
			}
			if !b.ethernet {
				want.SourceLID, want.ServiceLevel = port.LID, b.via.serviceLevel
			}
			to.expect(want)

			copy(headerRoom.of(to.want), headerRoom.of(to.load()))
			to.scatter(into, append(from.gather(r.spans), r.inline...))
			to.check(r.String())
			if !global {
				continue
			}
			if got := rdmatest.Must(uverbs.ParseGRH(headerRoom.of(to.want)))(t); got != header {
				t.Fatalf("%v has the header %+v, want %+v", r, got, header)
			}
		}
	})
}
