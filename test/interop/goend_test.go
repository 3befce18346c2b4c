package interop

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// goEnd is an end in this library.
type goEnd struct {
	rdmatest.Side
	config uverbs.QPConfig
	// receiver is QP again, unless the transport needs another.
	receiver *uverbs.QP
	t        *testing.T
	via      route
	srq      *uverbs.SRQ
	to       uverbs.Destination
	toSRQ    uverbs.SRQN
	// sender is the GID that receives must name, on EFA.
	sender  uverbs.GID
	windows map[uverbs.WindowType]*uverbs.MW
}

// newGoEnd returns an end that lasts until dev is closed. On iWARP it has no QP yet.
func newGoEnd(t *testing.T, dev *uverbs.Device, c config) *goEnd {
	t.Helper()
	e := &goEnd{t: t, via: c.via, windows: map[uverbs.WindowType]*uverbs.MW{}}
	e.PD = rdmatest.Must(dev.NewPD())(t)
	e.CQ = rdmatest.Must(dev.NewCQ(c.cq))(t)
	var domain *uverbs.XRCDomain
	shared := uverbs.SRQConfig{Depth: c.qp.RecvDepth, SGEs: c.qp.RecvSGEs}
	if c.qp.Type == uverbs.XRCSend {
		domain = rdmatest.Must(dev.NewXRCDomain(c.domain))(t)
		shared.XRCDomain, shared.CQ = domain, e.CQ
	}
	if c.srq {
		e.srq = rdmatest.Must(e.PD.NewSRQ(shared))(t)
		c.qp.RecvDepth, c.qp.RecvSGEs = 0, 0
	}
	e.register(c)

	c.qp.SendCQ = e.CQ
	second := uverbs.QPConfig{Type: receivers[c.qp.Type], Source: c.qp.Source, XRCDomain: domain}
	switch second.Type {
	case 0:
		c.qp.SRQ = e.srq
	case uverbs.DCTarget:
		second.SRQ, second.RecvCQ, second.DCKey = e.srq, e.CQ, dcKey
	default:
	}
	if e.config = c.qp; rdmatest.IsIWARP(dev) {
		return e
	}
	e.QP = rdmatest.Must(e.PD.NewQP(c.qp))(t)
	if e.receiver = e.QP; second.Type != 0 {
		e.receiver = rdmatest.Must(e.PD.NewQP(second))(t)
	}
	if second.Type == uverbs.DCTarget {
		rdmatest.Check(t, e.receiver.ActivateWithOptions(e.options()))
	}
	return e
}

func (e *goEnd) register(c config) {
	access := uverbs.LocalWrite | uverbs.RemoteWrite | uverbs.RemoteRead
	if e.PD.Device().Supports(uverbs.FeatureWindowType2) {
		access |= uverbs.WindowBind
	}
	if e.PD.Device().Supports(uverbs.FeatureAtomics) {
		access |= uverbs.RemoteAtomic
	}
	if c.relaxed {
		access |= uverbs.RelaxedOrdering
	}
	switch t := e.t; {
	case c.region == onDemand:
		e.MR = rdmatest.Must(e.PD.AllocWithOptions(regionSize, access|uverbs.OnDemand, uverbs.AllocOptions{Memory: uverbs.OffHeap}))(t)
	case c.region == implicit:
		key := rdmatest.Must(e.PD.RegisterImplicit(uverbs.LocalWrite | uverbs.WindowBind))(t)
		e.MR = rdmatest.Must(key.Register(make([]byte, regionSize)))(t)
	case c.region == reregistered:
		first := rdmatest.Must(rdmatest.Must(e.PD.Device().NewPD())(t).Alloc(1, 0))(t)
		e.MR = rdmatest.Must(first.Reregister(uverbs.MRChange{PD: e.PD, Memory: make([]byte, regionSize), Access: &access}))(t)
	case c.iova != 0:
		// Go starts an object this large at a page.
		e.MR = rdmatest.Must(e.PD.RegisterAt(make([]byte, regionSize), c.iova, access))(t)
	default:
		e.MR = rdmatest.Must(e.PD.Alloc(regionSize, access))(t)
	}
}

func (e *goEnd) endpoint() address {
	if rdmatest.IsIWARP(e.PD.Device()) {
		self := uverbs.Endpoint{QP: e.QP.Number()}
		return address{self, self}
	}
	self := address{rdmatest.Must(e.receiver.Endpoint())(e.t), rdmatest.Must(e.QP.Endpoint())(e.t)}
	if e.srq != nil {
		self.SRQ = e.srq.Number()
	}
	return self
}

func (e *goEnd) remote() uverbs.Remote { return e.MR.Remote() }
func (e *goEnd) store(memory []byte)   { copy(e.MR.Bytes(), memory) }
func (e *goEnd) load() []byte          { return slices.Clone(e.MR.Bytes()) }
func (e *goEnd) resizeCQ(depth int)    { rdmatest.Check(e.t, e.CQ.Resize(depth)) }
func (e *goEnd) limitSRQ(limit int)    { rdmatest.Check(e.t, e.srq.SetLimit(limit)) }

func (e *goEnd) steer(rule uverbs.FlowRule) { rdmatest.Must(e.QP.NewFlow(rule))(e.t) }

func (e *goEnd) moderateCQ(count int, period time.Duration) {
	rdmatest.Check(e.t, e.CQ.Moderate(count, period))
}

func (e *goEnd) options() uverbs.ConnectOptions {
	via := e.via
	if e.PD.Device().Supports(uverbs.FeatureSRD) {
		return uverbs.ConnectOptions{}
	}
	return uverbs.ConnectOptions{
		Global: via.global, TrafficClass: via.trafficClass, FlowLabel: via.flowLabel, HopLimit: via.hopLimit, ServiceLevel: via.serviceLevel,
		// As in the C peer.
		AckTimeout: 67 * time.Millisecond, Retries: 7, RNRTimer: 640 * time.Microsecond, RNRRetries: 7,
	}
}

func (e *goEnd) connect(peer address) {
	switch via := e.via; e.QP.Config().Type {
	case uverbs.RawPacket:
		rdmatest.Check(e.t, e.QP.Activate())
	case uverbs.UD, uverbs.DCInitiator, uverbs.SRD:
		if e.PD.Device().Supports(uverbs.FeatureSRD) {
			e.sender = peer.GID
		}
		rdmatest.Check(e.t, e.QP.ActivateWithOptions(e.options()))
		path := peer.Path()
		path.Source, path.Global = e.QP.Config().Source, path.Global || via.global
		path.TrafficClass, path.FlowLabel, path.HopLimit, path.ServiceLevel = via.trafficClass, via.flowLabel, via.hopLimit, via.serviceLevel
		e.to = uverbs.Destination{AH: rdmatest.Must(e.PD.NewAH(path))(e.t), QP: peer.QP, QKey: peer.QKey, DCKey: peer.DCKey}
	default:
		rdmatest.Check(e.t, e.QP.ConnectWithOptions(peer.Endpoint, e.options()))
		if e.toSRQ = peer.SRQ; e.receiver != e.QP {
			rdmatest.Check(e.t, e.receiver.ConnectWithOptions(peer.sender, e.options()))
		}
	}
}

func (e *goEnd) holdQP(number uverbs.QPN) {
	rdmatest.Check(e.t, e.receiver.Close())
	if number != 0 {
		e.receiver = rdmatest.Must(e.PD.OpenQP(e.srq.Config().XRCDomain, number))(e.t)
	}
}

func (e *goEnd) restart() {
	for _, qp := range slices.Compact([]*uverbs.QP{e.QP, e.receiver}) {
		if qp.Config().Type != uverbs.DCTarget {
			rdmatest.Check(e.t, qp.Modify(uverbs.QPChange{State: uverbs.StateError}))
			rdmatest.Check(e.t, qp.Reset())
		}
	}
}

func (e *goEnd) slice(s span) uverbs.Slice { return e.MR.Slice(s.at, s.at+s.length) }

// gather puts the first span in Local for odd ids, so that both ways to give a list are used.
// An SRD read or write has only that way.
func (e *goEnd) gather(r request) (local uverbs.Slice, list []uverbs.Slice) {
	for _, s := range r.spans {
		list = append(list, e.slice(s))
	}
	if (r.id%2 == 1 || e.config.Type == uverbs.SRD && r.remote != uverbs.Remote{}) && len(list) > 0 {
		return list[0], list[1:]
	}
	return local, list
}

func (e *goEnd) send(batch ...request) {
	wrs := make([]uverbs.SendWR, len(batch))
	for i, r := range batch {
		wrs[i] = uverbs.SendWR{
			ID: r.id, Op: r.op, Flags: r.flags, Imm: r.imm, Inline: r.inline,
			Remote: r.remote, Compare: r.compare, Value: r.value, Invalidate: r.invalidate, To: e.to, SRQ: e.toSRQ,
		}
		wrs[i].Local, wrs[i].SGL = e.gather(r)
	}
	e.Send(e.t, wrs...)
}

func (e *goEnd) recv(batch ...request) {
	wrs := make([]uverbs.RecvWR, len(batch))
	for i, r := range batch {
		wrs[i].ID = r.id
		wrs[i].Local, wrs[i].SGL = e.gather(r)
	}
	if e.srq != nil {
		rdmatest.Must(e.srq.PostRecv(wrs...))(e.t)
		return
	}
	e.Recv(e.t, wrs...)
}

func (e *goEnd) bind(b binding) uverbs.Remote {
	if e.windows[b.kind] == nil {
		e.windows[b.kind] = rdmatest.Must(e.PD.NewMW(b.kind))(e.t)
	}
	wr := uverbs.BindWR{ID: b.id, Flags: b.flags, Window: e.windows[b.kind], Access: b.access}
	_, list := e.gather(request{spans: b.spans})
	wr.Slice = list[0]
	return rdmatest.Must(e.QP.BindList(wr, list[1:]...))(e.t)
}

func (e *goEnd) await(n int) []completion { return e.convert(rdmatest.Await(e.t, e.CQ, n)) }

func (e *goEnd) convert(wcs []uverbs.Completion) (all []completion) {
	for _, wc := range wcs {
		if (wc.Op == uverbs.OpRecv || wc.Op == uverbs.OpRecvWrite) && wc.SourceGID != e.sender {
			e.t.Fatalf("%+v is not from %v", wc, e.sender)
		}
		all = append(all, completion{
			ID: wc.ID, Status: wc.Status, Op: opcodes[wc.Op].completion, QP: wc.QP, Len: wc.Len, Flags: wc.Flags, Imm: wc.Imm,
			Invalidated: wc.Invalidated, SourceQP: wc.SourceQP, SourceLID: wc.SourceLID, ServiceLevel: wc.ServiceLevel,
		}.defined(e.QP.Config().Type))
	}
	return all
}

// asleep calls cause when a wait that does not spin has armed its CQ and is about to sleep.
type asleep struct {
	context.Context
	cause func()
}

func (a asleep) Done() <-chan struct{} {
	a.cause()
	return a.Context.Done()
}

func (e *goEnd) sleep(solicited bool, cause func(), n int) []completion {
	wait := e.CQ.Wait
	if solicited {
		wait = e.CQ.WaitSolicited
	}
	wcs := make([]uverbs.Completion, n)
	got := rdmatest.Must(wait(asleep{rdmatest.Context(e.t), sync.OnceFunc(cause)}, wcs))(e.t)
	return append(e.convert(wcs[:got]), e.await(n-got)...)
}
