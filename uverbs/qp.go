package uverbs

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// QPType is a transport, numbered as in libibverbs.
type QPType uint8

// The transports.
const (
	// RC is a reliable connection, with every operation.
	RC QPType = QPType(driver.RC)
	// UC is an unreliable connection, with sends and writes.
	UC QPType = QPType(driver.UC)
	// UD is unreliable datagrams: sends of one packet, to any number of peers.
	UD QPType = QPType(driver.UD)
)

func (t QPType) String() string { return nameOf([]string{RC: "RC", UC: "UC", UD: "UD"}, "QPType", t) }

func (t QPType) check() error {
	if t < RC || t > UD {
		return invalidf("Type is %d, not RC, UC or UD", uint8(t))
	}
	return nil
}

const (
	defaultDepth  = driver.DefaultDepth
	defaultSGEs   = 2
	defaultInline = 64
)

// QPConfig describes a queue pair. Only one of the CQs is required. The queues
// accept exactly the sizes asked for, on every device.
type QPConfig struct {
	_ [0]func()
	// Type is RC by default.
	Type QPType
	// SendCQ and RecvCQ get the completions. If one is nil, the other gets both.
	SendCQ, RecvCQ *CQ
	// SRQ, if set, supplies the receives, and RecvDepth and RecvSGEs must be zero.
	SRQ *SRQ

	// SendDepth and RecvDepth are how many requests can be outstanding. The default is 128.
	SendDepth, RecvDepth int
	// SendSGEs and RecvSGEs are how many slices a request can have. The default is 2.
	SendSGEs, RecvSGEs int
	// MaxInline is how many inline bytes a request can have. The default is 64.
	MaxInline int
	// Windows makes room in the send queue for [QP.Bind] and [OpLocalInvalidate].
	Windows bool
	// SingleOwner must be as in the CQs and the SRQ. See [CQConfig.SingleOwner].
	SingleOwner bool

	// Port is the local port. The default is the first that is active.
	Port int
	// Source selects the address that [QP.Endpoint] presents. By default the
	// library chooses, as [Device.SourceGID] describes.
	Source GIDEntry
	// PKeyIndex selects the partition; see [Device.PKeys].
	PKeyIndex int
	// QKey is what datagrams to a UD QP must carry.
	QKey QKey
}

// QP is a queue pair. It is safe for concurrent use, unless created with SingleOwner.
type QP struct {
	provider driver.QP
	number   QPN
	// failed says that the QP is known to be in the error state.
	failed atomic.Bool
	// minRecv is the shortest receive; only datagrams have one.
	minRecv uint64
	config  QPConfig
	send    sendQueue
	recv    workQueue

	index driver.QPIndex
	psn   PSN
	pd    *PD
	port  atomic.Int32

	// lastReceive is woken by EventLastReceive.
	lastReceive waiter

	// failureMu guards firstFailure, which two CQs may set, and failReason.
	failureMu    sync.Mutex
	firstFailure Completion
	failReason   error

	// controlMu orders the control calls on this QP, and guards the rest.
	controlMu sync.Mutex
	state     QPState
	// presented is the address in the last Endpoint or connection, if any.
	presented GIDEntry
	groups    map[group]struct{}
	ece       ECE
	// offered is ece as it was before any negotiation.
	offered   ECE
	negotiate func(options uint32, modify driver.Command) (uint32, error)
	res       resource
}

// NewQP creates a queue pair in [StateInit], so that receives can be posted at
// once. It sends after [QP.Connect], or for UD after [QP.Activate].
func (pd *PD) NewQP(config QPConfig) (*QP, error) {
	const op = "create QP"
	d := pd.res.dev
	config = config.withDefaults()
	if config.SendCQ == nil {
		return nil, d.fail(op, invalidf("neither SendCQ nor RecvCQ is set"))
	}
	needs := []*resource{&pd.res, &config.SendCQ.res, &config.RecvCQ.res}
	if config.SRQ != nil {
		needs = append(needs, &config.SRQ.res)
	}
	qp := &QP{config: config, pd: pd, state: StateReset, psn: rand.N[PSN](max24 + 1)}
	qp.res.init(d, qp, "QP", needs...)
	if err := qp.res.create(op, qp.create); err != nil {
		return nil, err
	}
	return qp, nil
}

func (c QPConfig) withDefaults() QPConfig {
	c.Type = cmp.Or(c.Type, RC)
	c.SendCQ, c.RecvCQ = cmp.Or(c.SendCQ, c.RecvCQ), cmp.Or(c.RecvCQ, c.SendCQ)
	c.SendDepth, c.SendSGEs = cmp.Or(c.SendDepth, defaultDepth), cmp.Or(c.SendSGEs, defaultSGEs)
	c.MaxInline = cmp.Or(c.MaxInline, defaultInline)
	if c.SRQ == nil {
		c.RecvDepth, c.RecvSGEs = cmp.Or(c.RecvDepth, defaultDepth), cmp.Or(c.RecvSGEs, defaultSGEs)
	}
	return c
}

func (c QPConfig) check(d *Device) error {
	owner, send, recv := c.SingleOwner, &c.SendCQ.config, &c.RecvCQ.config
	switch {
	case send.SingleOwner != owner, recv.SingleOwner != owner, c.SRQ != nil && c.SRQ.config.SingleOwner != owner:
		return invalidf("SingleOwner must be the same for a QP, its CQs and its SRQ")
	case c.SRQ != nil && (c.RecvDepth != 0 || c.RecvSGEs != 0):
		return invalidf("a QP with an SRQ has no RecvDepth or RecvSGEs")
	case (send.Clock == RealTimeClock) != (recv.Clock == RealTimeClock):
		return invalidf("if one of SendCQ and RecvCQ has the real-time clock, both must")
	case c.Windows && c.Type == UD:
		return invalidf("a UD QP cannot bind windows")
	case c.Windows && d.attr.Features&(FeatureWindowType1|FeatureWindowType2) == 0:
		return d.require(FeatureWindowType2)
	}
	return firstError(c.Type.check(),
		checkRange("SendDepth", c.SendDepth, d.attr.MaxQPDepth), checkRange("RecvDepth", c.RecvDepth, d.attr.MaxQPDepth),
		checkRange("SendSGEs", c.SendSGEs, d.attr.MaxSGEs), checkRange("RecvSGEs", c.RecvSGEs, d.attr.MaxSGEs),
		checkRange("MaxInline", c.MaxInline, d.attr.MaxInline))
}

func (qp *QP) create() (err error) {
	d, c := qp.res.dev, &qp.config
	if err := c.check(d); err != nil {
		return err
	}
	if c.Port, err = d.choosePort(c.Port); err != nil {
		return err
	}
	if qp.index, err = d.qps.reserve(); err != nil {
		return err
	}
	if err := qp.createRings(); err != nil {
		d.qps.vacate(qp.index)
		return err
	}
	qp.startQueues()
	if err := qp.initialize(); err != nil {
		_ = qp.destroy()
		qp.free()
		return err
	}
	return nil
}

func (qp *QP) createRings() error {
	d, c := qp.res.dev, &qp.config
	request := kernel.QPRequest{
		Token: qp.res.token, Type: uint8(c.Type), PD: qp.pd.res.handle, SendCQ: c.SendCQ.res.handle, RecvCQ: c.RecvCQ.res.handle,
		Cap: abi.QPCap{
			MaxSendWR: uint32(c.SendDepth), MaxRecvWR: uint32(c.RecvDepth),
			MaxSendSGE: uint32(c.SendSGEs), MaxRecvSGE: uint32(c.RecvSGEs), MaxInlineData: uint32(c.MaxInline),
		},
	}
	if c.SRQ != nil {
		request.SRQ, request.HasSRQ = c.SRQ.res.handle, true
	}
	created := false
	provider, info, err := d.provider.NewQP(driver.QPConfig{
		Index: qp.index, Type: driver.QPType(c.Type), Windows: c.Windows, MaxInline: c.MaxInline,
		SendDepth: c.SendDepth, RecvDepth: c.RecvDepth, SendSGEs: c.SendSGEs, RecvSGEs: c.RecvSGEs,
	}, func(data kernel.DriverData) (kernel.Handle, driver.QPN, error) {
		handle, number, err := d.kernel.CreateQP(request, data)
		qp.res.handle, qp.number, created = handle, QPN(number), err == nil
		return handle, driver.QPN(number), err
	})
	if err != nil && created {
		_ = qp.destroy()
	}
	qp.provider, qp.send.requests = provider, info.Requests
	qp.ece, qp.negotiate = ECE{Vendor: info.ECEVendor, Options: info.ECEOptions}, info.Negotiate
	qp.offered = qp.ece
	return err
}

func (qp *QP) startQueues() {
	d, c, s, r := qp.res.dev, &qp.config, &qp.send, &qp.recv
	qp.res.name = fmt.Sprintf("QP %d", qp.number)
	s.init("send", &qp.res, qp.pd, c.SendDepth, driver.CeilPow2(c.SendDepth), c.SendSGEs)
	r.init("receive", &qp.res, qp.pd, c.RecvDepth, driver.CeilPow2(c.RecvDepth), c.RecvSGEs)
	s.cq, r.cq, s.qp, r.qp = c.SendCQ, c.RecvCQ, qp.number, qp.number
	s.locked, r.locked = !c.SingleOwner, !c.SingleOwner
	s.maxInline, s.maxReadSGEs = uint32(c.MaxInline), uint32(d.attr.MaxReadSGEs)
	s.gate.Store(gateState)
	r.gate.Store(gateState)
	if c.SRQ != nil {
		r.gate.Or(gateShared)
		qp.lastReceive = make(waiter, 1)
	}
	if c.Type == UD {
		s.datagram, qp.minRecv = true, GRHLen
	}
	if c.Windows {
		s.watches = make([]watch, 0, c.SendDepth)
	}
	qp.allowOperations(0)
	qp.pd.addQueues(&s.workQueue, r)
	d.qps.set(qp.index, qp)
}

// Number returns the QP's number, which its completions carry.
func (qp *QP) Number() QPN { return qp.number }

// PD returns the domain that the QP was made from.
func (qp *QP) PD() *PD { return qp.pd }

// SendCQ returns the CQ of the QP's sends.
func (qp *QP) SendCQ() *CQ { return qp.config.SendCQ }

// RecvCQ returns the CQ of the QP's receives, which may be the same.
func (qp *QP) RecvCQ() *CQ { return qp.config.RecvCQ }

// Config returns the QP's configuration, with the defaults filled in.
func (qp *QP) Config() QPConfig { return qp.config }

// control runs a control call that reads or changes the QP's state.
func (qp *QP) control(op string, call func() error) error {
	return qp.res.control(op, func() error {
		qp.controlMu.Lock()
		defer qp.controlMu.Unlock()
		return call()
	})
}
