package uverbs

import (
	"cmp"
	"fmt"
	"math/rand/v2"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// NewQP creates a queue pair in [StateInit], so that receives can be posted at
// once. It sends after [QP.Connect], or for UD after [QP.Activate].
func (pd *PD) NewQP(config QPConfig) (*QP, error) {
	const op = "create QP"
	d := pd.res.dev
	config.Type = cmp.Or(config.Type, RC)
	config.SendCQ, config.RecvCQ = cmp.Or(config.SendCQ, config.RecvCQ), cmp.Or(config.RecvCQ, config.SendCQ)
	if config.SendCQ == nil {
		return nil, d.fail(op, invalid.Errorf("neither SendCQ nor RecvCQ is set"))
	}
	needs := []*resource{&pd.res, &config.SendCQ.res, &config.RecvCQ.res}
	if config.SRQ != nil {
		needs = append(needs, &config.SRQ.res)
	}
	qp := &QP{config: config, transport: config.Type.transport(), pd: pd, state: StateReset, psn: rand.N[PSN](max24 + 1)}
	qp.res.init(d, qp, "QP", needs...)
	if err := qp.res.create(op, qp.create); err != nil {
		return nil, err
	}
	// An overrun from now on finds the QP among the CQ's users.
	qp.checkOverrun()
	return qp, nil
}

func (c *QPConfig) check(d *Device) error {
	if err := c.Type.check(); err != nil {
		return err
	}
	owner, send, recv := c.SingleOwner, &c.SendCQ.config, &c.RecvCQ.config
	_, provided := d.caps.Transports[driver.QPType(c.Type)]
	switch {
	case !provided:
		return driver.TheDevice.Lacks(fmt.Sprintf("%v QPs; use %s", c.Type, transportNames(d.caps.Transports)))
	case send.SingleOwner != owner, recv.SingleOwner != owner, c.SRQ != nil && c.SRQ.config.SingleOwner != owner:
		return invalid.Errorf("SingleOwner must be the same for a QP, its CQs and its SRQ")
	case c.SRQ != nil && (c.RecvDepth != 0 || c.RecvSGEs != 0):
		return invalid.Errorf("a QP with an SRQ has no RecvDepth or RecvSGEs")
	case c.ScatterToCQE && c.SRQ != nil && !c.SRQ.config.ScatterToCQE:
		return invalid.Errorf("a QP with ScatterToCQE needs an SRQ that has it too")
	case (send.Clock == RealTimeClock) != (recv.Clock == RealTimeClock):
		return invalid.Errorf("if one of SendCQ and RecvCQ has the real-time clock, both must")
	case c.Windows && !c.Type.transport().Operations.Has(driver.OpBind):
		return invalid.Errorf("a %v QP cannot bind windows", c.Type)
	case c.Windows && d.attr.Features&(FeatureWindowType1|FeatureWindowType2) == 0:
		return d.require(FeatureWindowType2)
	case c.SendCQ.overrun(), c.RecvCQ.overrun():
		return errOverrunAdvice
	}
	return nil
}

// sizes lists them in the order of [driver.Sizes].
func (c *QPConfig) sizes(limits *DeviceAttr) []size {
	recvDepth, recvSGEs := defaultDepth, defaultSGEs
	if c.SRQ != nil {
		recvDepth, recvSGEs = 0, 0
	}
	return []size{
		{name: "SendDepth", value: &c.SendDepth, byDefault: defaultDepth, limit: limits.MaxQPDepth},
		{name: "RecvDepth", value: &c.RecvDepth, byDefault: recvDepth, limit: limits.MaxQPDepth},
		{name: "SendSGEs", value: &c.SendSGEs, byDefault: defaultSGEs, limit: limits.MaxSGEs},
		{name: "RecvSGEs", value: &c.RecvSGEs, byDefault: recvSGEs, limit: limits.MaxSGEs},
		{name: "MaxInline", value: &c.MaxInline, byDefault: defaultInline, limit: limits.MaxInline},
	}
}

func (qp *QP) create() (err error) {
	d, c := qp.res.dev, &qp.config
	sizes := c.sizes(&d.attr)
	if err := firstError(c.check(d), ask(sizes)); err != nil {
		return err
	}
	if c.Port, err = d.choosePort(c.Port); err != nil {
		return err
	}
	if qp.index, err = d.qps.reserve(); err != nil {
		return err
	}
	config := driver.QPConfig{
		Sizes: driver.Sizes{
			SendDepth: c.SendDepth, RecvDepth: c.RecvDepth, SendSGEs: c.SendSGEs, RecvSGEs: c.RecvSGEs, MaxInline: c.MaxInline,
		},
		PD: qp.pd.provider, Index: qp.index, Transport: qp.transport, Windows: c.Windows,
		ScatterToCQE: c.ScatterToCQE, WideSendCQ: c.SendCQ.config.WideEntries,
		SendSlots: newSlots(qp.transport.Order, c.SendDepth, 0), RecvSlots: newSlots(qp.transport.Order, c.RecvDepth, 0),
	}
	if c.SRQ != nil {
		config.SRQ = driver.FirstSRQ + c.SRQ.index
	}
	provider, info, err := d.provider.NewQP(config, qp.res.creating(qp.createInKernel))
	if err != nil {
		d.qps.vacate(qp.index)
		return err
	}
	g := info.Granted
	err = accept(sizes, g.SendDepth, g.RecvDepth, g.SendSGEs, g.RecvSGEs, g.MaxInline)
	qp.provider = provider
	qp.startQueues(config, info)
	if err == nil {
		err = qp.initialize()
	}
	if err != nil {
		_ = qp.res.destroy()
		qp.free()
	}
	return err
}

func (qp *QP) createInKernel(data kernel.DriverData) (driver.Reply, error) {
	c := &qp.config
	request := kernel.QPRequest{
		Token: qp.res.token, Type: qp.transport.KernelType, PD: qp.pd.res.handle, SendCQ: c.SendCQ.res.handle, RecvCQ: c.RecvCQ.res.handle,
		Cap: abi.QPCap{
			MaxSendWR: uint32(c.SendDepth), MaxRecvWR: uint32(c.RecvDepth),
			MaxSendSGE: uint32(c.SendSGEs), MaxRecvSGE: uint32(c.RecvSGEs), MaxInlineData: uint32(c.MaxInline),
		},
	}
	if c.SRQ != nil {
		request.SRQ, request.HasSRQ = c.SRQ.res.handle, true
	}
	handle, number, granted, err := qp.res.dev.kernel.CreateQP(request, data)
	qp.number = QPN(number)
	return driver.Reply{Handle: handle, QPN: driver.QPN(number), Sizes: driver.Sizes{
		SendDepth: count(granted.MaxSendWR), RecvDepth: count(granted.MaxRecvWR),
		SendSGEs: count(granted.MaxSendSGE), RecvSGEs: count(granted.MaxRecvSGE), MaxInline: count(granted.MaxInlineData),
	}}, err
}

func (qp *QP) startQueues(config driver.QPConfig, info driver.QPInfo) {
	d, c, s, r := qp.res.dev, &qp.config, &qp.send, &qp.recv
	qp.res.name = fmt.Sprintf("QP %d", qp.number)
	qp.ece = ECE{Vendor: info.ECE.Vendor, Options: info.ECE.Options}
	qp.offered = qp.ece
	l := &lanes{requests: info.Requests, srq: c.SRQ, owner: qp}
	qp.lanes = l
	s.init("send", &qp.res, qp.pd, c.SendDepth, c.SendSGEs, config.SendSlots, &l.send)
	r.init("receive", &qp.res, qp.pd, c.RecvDepth, c.RecvSGEs, config.RecvSlots, &l.recv)
	r.minLength = uint32(qp.transport.Header)
	if c.ScatterToCQE {
		s.scatterToCQE()
		r.scatterToCQE()
	}
	s.cq, r.cq, s.qp, r.qp = c.SendCQ, c.RecvCQ, qp.number, qp.number
	s.index, s.sends = qp.index, true
	s.locked, r.locked = !c.SingleOwner, !c.SingleOwner
	s.maxInline, s.maxReadSGEs = uint32(c.MaxInline), uint32(d.attr.MaxReadSGEs)
	s.requests, s.providerFast, s.datagram = info.Requests, info.Fast, qp.transport.Addressing == driver.Datagram
	if s.ordered && !info.SignalsAll {
		s.maxSilent = s.depth / 2
	}
	s.gate.Store(gateState)
	r.gate.Store(gateState)
	if c.SRQ != nil {
		r.gate.Or(gateShared)
		qp.lastReceive = newSignal()
	}
	if c.Windows {
		s.changes = make([]windowChange, len(s.receipts))
	}
	qp.allowOperations(0)
	qp.addDemand(+1)
	d.qps.Set(qp.index, l)
	d.ledger.mu.Lock()
	defer d.ledger.mu.Unlock()
	d.ledger.qps[qp.number] = qp
}

// addDemand counts, or with sign -1 discounts, the QP's queues in their CQs.
func (qp *QP) addDemand(sign int64) {
	c := &qp.config
	receives := c.RecvDepth
	if c.SRQ != nil {
		receives = c.SRQ.config.Depth
	}
	c.SendCQ.demand.Add(sign * int64(c.SendDepth))
	c.RecvCQ.demand.Add(sign * int64(receives))
}
