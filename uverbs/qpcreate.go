package uverbs

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// NewQP creates a queue pair in [StateInit], so that receives can be posted at
// once. It works after [QP.Connect], or if it has no connection after [QP.Activate].
func (pd *PD) NewQP(config QPConfig) (*QP, error) {
	return pd.newQP("create QP", config, (*QP).create)
}

func (pd *PD) newQP(op string, config QPConfig, create func(*QP) error) (*QP, error) {
	d := pd.res.dev
	config.Type = cmp.Or(config.Type, RC)
	config.SendCQ, config.RecvCQ = cmp.Or(config.SendCQ, config.RecvCQ), cmp.Or(config.RecvCQ, config.SendCQ)
	qp := &QP{config: config, transport: d.transport(config.Type), pd: pd, state: StateReset, psn: rand.N[PSN](max24 + 1)}
	needs := []*resource{&pd.res}
	switch {
	case config.SendCQ != nil:
		qp.send.cq, qp.recv.cq = config.SendCQ, config.RecvCQ
		needs = append(needs, &config.SendCQ.res, &config.RecvCQ.res)
	case qp.transport != nil && qp.transport.Receiving == driver.FromDomain:
		idle := d.newIdleCQ(config.SingleOwner)
		qp.send.cq, qp.recv.cq = idle, idle
	default:
		return nil, d.fail(op, invalid.Errorf("neither SendCQ nor RecvCQ is set"))
	}
	if config.SRQ != nil {
		needs = append(needs, &config.SRQ.res)
	}
	if config.XRCDomain != nil {
		needs = append(needs, &config.XRCDomain.res)
	}
	qp.res.init(d, qp, "QP", needs...)
	if err := qp.res.create(op, func() error { return create(qp) }); err != nil {
		return nil, err
	}
	// An overrun from now on finds the QP among the CQ's users.
	qp.checkOverrun()
	return qp, nil
}

// transport returns a type of QP as the device has it, or nil if the type is unknown.
func (d *Device) transport(t QPType) *driver.Transport {
	transport := t.transport()
	switch {
	case transport != nil && d.caps.Slotted:
		transport = new(*transport)
		transport.Order = driver.Slotted
	case t == RC && d.caps.IWARP:
		transport = driver.OverTCP
	}
	return transport
}

func (qp *QP) check() error {
	d, c := qp.res.dev, &qp.config
	if err := c.Type.check(); err != nil {
		return err
	}
	needed := Features(qp.transport.Feature)
	if _, provided := d.caps.Transports[driver.QPType(c.Type)]; !provided && needed&Features(driver.Classic) == needed {
		return driver.TheDevice.Lacks(fmt.Sprintf("%v QPs; use %s", c.Type, transportNames(d.caps.Transports)))
	}
	if err := firstError(d.require(needed), c.checkQueues(qp.transport)); err != nil {
		return err
	}
	owner, send, recv := c.SingleOwner, &qp.send.cq.config, &qp.recv.cq.config
	switch {
	case send.SingleOwner != owner, recv.SingleOwner != owner, c.SRQ != nil && c.SRQ.config.SingleOwner != owner:
		return invalid.Errorf("SingleOwner must be the same for a QP, its CQs and its SRQ")
	case c.ScatterToCQE && c.SRQ != nil && !c.SRQ.config.ScatterToCQE:
		return invalid.Errorf("a QP with ScatterToCQE needs an SRQ that has it too")
	case (send.Clock == RealTimeClock) != (recv.Clock == RealTimeClock):
		return invalid.Errorf("if one of SendCQ and RecvCQ has the real-time clock, both must")
	case c.Windows && !qp.transport.Operations.Has(driver.OpBind):
		return invalid.Errorf("a %v QP cannot bind windows", c.Type)
	case c.Windows && d.attr.Features&(FeatureWindowType1|FeatureWindowType2) == 0:
		return d.require(FeatureWindowType2)
	case c.DCKey != 0 && qp.transport.Receiving != driver.SharedOnly:
		return invalid.Errorf("a %v QP has no DCKey; an initiator gives it in each request", c.Type)
	case qp.send.cq.overrun(), qp.recv.cq.overrun():
		return errOverrunAdvice
	}
	return nil
}

// checkQueues refuses sizes and objects for queues that the QP will not have.
func (c *QPConfig) checkQueues(t *driver.Transport) error {
	switch {
	case c.SRQ != nil && c.SRQ.config.XRCDomain != nil:
		return invalid.Errorf("an SRQ in an XRC domain belongs to no QP; peers name it in their requests")
	case c.SRQ != nil && t.Receiving != driver.OwnOrShared && t.Receiving != driver.SharedOnly:
		return invalid.Errorf("a %v QP takes no SRQ", c.Type)
	case c.SRQ == nil && t.Receiving == driver.SharedOnly:
		return invalid.Errorf("a %v QP needs an SRQ", c.Type)
	case (c.XRCDomain != nil) != (t.Receiving == driver.FromDomain):
		return invalid.Errorf("an XRCRecv QP needs an XRCDomain, and no other type takes one")
	case c.SRQ != nil && (c.RecvDepth > 0 || c.RecvSGEs != 0):
		return invalid.Errorf("a QP with an SRQ has no RecvDepth or RecvSGEs")
	case !c.hasReceives(t) && (c.RecvDepth > 0 || c.RecvSGEs != 0):
		return invalid.Errorf("this %v QP has no receive queue, so no RecvDepth or RecvSGEs", c.Type)
	case t.Operations == 0 && (c.SendDepth != 0 || c.SendSGEs != 0 || c.MaxInline > 0):
		return invalid.Errorf("a %v QP has no send queue, so no SendDepth, SendSGEs or MaxInline", c.Type)
	}
	return nil
}

func (c *QPConfig) hasReceives(t *driver.Transport) bool {
	return c.SRQ == nil && c.RecvDepth != None && (t.Receiving == driver.OwnOrShared || t.Receiving == driver.OwnOnly)
}

// sizes lists them in the order of [driver.Sizes], and then BindSGEs.
func (c *QPConfig) sizes(t *driver.Transport, limits *DeviceAttr) []size {
	when := func(present bool, size int) int {
		if present {
			return size
		}
		return 0
	}
	sends, receives := t.Operations != 0, c.hasReceives(t)
	return []size{
		{name: "SendDepth", value: &c.SendDepth, byDefault: when(sends, defaultDepth), limit: limits.MaxQPDepth},
		{name: "RecvDepth", value: &c.RecvDepth, byDefault: when(receives, defaultDepth), limit: limits.MaxQPDepth, optional: true},
		{name: "SendSGEs", value: &c.SendSGEs, byDefault: when(sends, defaultSGEs), limit: limits.MaxSGEs},
		{name: "RecvSGEs", value: &c.RecvSGEs, byDefault: when(receives, defaultSGEs), limit: limits.MaxSGEs},
		{name: "MaxInline", value: &c.MaxInline, byDefault: when(sends, defaultInline), limit: limits.MaxInline, optional: true},
		{name: "BindSGEs", value: &c.BindSGEs, byDefault: when(c.Windows, defaultBindSGEs), limit: max(limits.MaxBindSGEs, 1)},
	}
}

func (qp *QP) create() (err error) {
	d, c := qp.res.dev, &qp.config
	if err := qp.check(); err != nil {
		return err
	}
	// A Config of a QP with list windows stays good for one without.
	if !c.Windows || !d.Supports(FeatureWindowList) {
		c.BindSGEs = 0
	}
	qp.none.recvDepth, qp.none.inline = min(c.RecvDepth, 0), min(c.MaxInline, 0)
	sizes := c.sizes(qp.transport, &d.attr)
	if err := ask(sizes); err != nil {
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
		PD: qp.pd.provider, Index: qp.index, Type: driver.QPType(c.Type), Transport: qp.transport, BindSGEs: c.BindSGEs, DCKey: uint64(c.DCKey),
		SendCQ: qp.send.cq.provider, RecvCQ: qp.recv.cq.provider, ScatterToCQE: c.ScatterToCQE, WideSendCQ: qp.send.cq.config.WideEntries,
		SendSlots: newSlots(qp.transport.Order, c.SendDepth, 0), RecvSlots: newSlots(qp.transport.Order, c.RecvDepth, 0),
	}
	if c.SRQ != nil {
		config.SRQ = driver.FirstSRQ + c.SRQ.index
	}
	config.Asked = new(config.Sizes)
	provider, info, err := d.provider.NewQP(config, qp.res.creating(func(data kernel.DriverData) (driver.Reply, error) {
		return qp.createInKernel(config.Asked, data)
	}))
	if err != nil {
		d.qps.vacate(qp.index)
		return err
	}
	g := info.Granted
	err = accept(sizes, g.SendDepth, g.RecvDepth, g.SendSGEs, g.RecvSGEs, g.MaxInline, c.BindSGEs)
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

func (qp *QP) createInKernel(asked *driver.Sizes, data kernel.DriverData) (driver.Reply, error) {
	c := &qp.config
	request := kernel.QPRequest{
		Token: qp.res.token, Type: qp.transport.KernelType, PD: qp.pd.res.handle, SendCQ: qp.send.cq.res.handle, RecvCQ: qp.recv.cq.res.handle,
		Cap: abi.QPCap{
			MaxSendWR: uint32(asked.SendDepth), MaxRecvWR: uint32(asked.RecvDepth),
			MaxSendSGE: uint32(asked.SendSGEs), MaxRecvSGE: uint32(asked.RecvSGEs), MaxInlineData: uint32(asked.MaxInline),
		},
	}
	if c.SRQ != nil {
		request.SRQ, request.HasSRQ = c.SRQ.res.handle, true
	}
	if c.XRCDomain != nil {
		request.Domain, request.HasDomain = c.XRCDomain.res.handle, true
	}
	handle, number, granted, err := qp.res.dev.kernel.CreateQP(request, data)
	if !qp.transport.Unstoppable {
		qp.number.Store(number)
	}
	if qp.transport.Addressing == driver.Frame {
		err = explainRawPrivilege(err)
	}
	return driver.Reply{Handle: handle, QPN: driver.QPN(number), Sizes: driver.Sizes{
		SendDepth: count(granted.MaxSendWR), RecvDepth: count(granted.MaxRecvWR),
		SendSGEs: count(granted.MaxSendSGE), RecvSGEs: count(granted.MaxRecvSGE), MaxInline: count(granted.MaxInlineData),
	}}, err
}

func (qp *QP) startQueues(config driver.QPConfig, info driver.QPInfo) {
	d, c, s, r := qp.res.dev, &qp.config, &qp.send, &qp.recv
	qp.res.name = fmt.Sprintf("QP %d", qp.Number())
	if qp.transport.Unstoppable {
		qp.res.name = qp.transport.Name
	}
	qp.ece = ECE{Vendor: info.ECE.Vendor, Options: info.ECE.Options}
	qp.offered = qp.ece
	l := &lanes{requests: info.Requests, srq: c.SRQ, owner: qp}
	qp.lanes = l
	s.init("send", &qp.res, qp.pd, c.SendDepth, c.SendSGEs, config.SendSlots, &l.send)
	r.init("receive", &qp.res, qp.pd, c.RecvDepth, c.RecvSGEs, config.RecvSlots, &l.recv)
	l.slottedSend, l.slottedRecv = s.ifSlotted(), r.ifSlotted()
	if l.slottedSend != nil {
		qp.slotted = qp.provider.(driver.SlottedQP)
	}
	r.minLength, s.maxPeer = uint32(qp.transport.Header), max24
	if d.caps.Slotted {
		r.minLength, s.maxPeer = max(r.minLength, 1), math.MaxUint16
	}
	s.bareTransfers = qp.transport.BareTransfers
	if c.ScatterToCQE {
		s.scatterToCQE()
		r.scatterToCQE()
	}
	s.allowPaging(d.paging[c.Type]&pagesForSends != 0)
	r.allowPaging(d.paging[c.Type]&pagesForReceives != 0)
	if s.addressing = qp.transport.Addressing; s.addressing == driver.Frame {
		s.sourceExcused &^= permitCPU
	}
	s.index, s.sends = qp.index, true
	s.locked, r.locked = !c.SingleOwner, !c.SingleOwner
	s.maxInline, s.maxReadSGEs = uint32(c.MaxInline), uint32(d.attr.MaxReadSGEs)
	s.requests, s.providerFast = info.Requests, info.Fast
	if s.ordered && !info.SignalsAll {
		s.maxSilent = s.depth / 2
	}
	s.gate.Or(gateState)
	r.gate.Or(gateState)
	if c.SRQ != nil {
		r.gate.Or(gateShared)
		qp.lastReceive = newSignal()
	}
	if c.Windows {
		s.changes, s.binding = make([]windowChange, len(s.receipts)), make([]Slice, 0, c.BindSGEs)
	}
	qp.allowOperations(0)
	qp.addDemand(+1)
	if !qp.transport.Unstoppable {
		qp.setNumber(qp.Number())
	}
	d.qps.Set(qp.index, l)
}

func (qp *QP) setNumber(number QPN) {
	qp.number.Store(uint32(number))
	for _, q := range []*workQueue{&qp.send.workQueue, &qp.recv} {
		// No completion names the QP yet, so a single owner does not look.
		q.freeze()
		q.qp = number
		q.thaw()
	}
	l := &qp.res.dev.ledger
	l.mu.Lock()
	defer l.mu.Unlock()
	l.qps[number] = qp
}

// addDemand counts, or with sign -1 discounts, the QP's queues in their CQs.
func (qp *QP) addDemand(sign int64) {
	c := &qp.config
	receives := c.RecvDepth
	if c.SRQ != nil {
		receives = c.SRQ.config.Depth
	}
	qp.send.cq.demand.Add(sign * int64(c.SendDepth))
	qp.recv.cq.demand.Add(sign * int64(receives))
}
