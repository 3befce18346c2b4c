package uverbs

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/invalid"
)

// QPType is a transport. Those below 128 are numbered as in libibverbs.
type QPType uint8

// The transports.
const (
	// RC is a reliable connection, with every operation.
	RC QPType = QPType(driver.RC)
	// UC is an unreliable connection, with sends and writes.
	UC QPType = QPType(driver.UC)
	// UD is unreliable datagrams: sends of one packet, to any number of peers.
	UD QPType = QPType(driver.UD)
	// RawPacket sends whole Ethernet frames, and receives those that [QP.NewFlow] steers to
	// it. It needs CAP_NET_RAW.
	RawPacket QPType = QPType(driver.RawPacket)
	// XRCSend is one direction of a reliable connection, to all the SRQs in the domain of
	// the peer's XRCRecv. It has no receive queue.
	XRCSend QPType = QPType(driver.XRCSend)
	// XRCRecv is the other end. It has no queues, and needs no CQ.
	XRCRecv QPType = QPType(driver.XRCRecv)
	// DCInitiator sends reliably to any number of DC targets, by connecting to each in
	// turn. It has no receive queue. One request's failure flushes those to every target.
	DCInitiator QPType = QPType(driver.DCInitiator)
	// DCTarget serves any number of initiators, and needs an SRQ. It has no send queue, and gets
	// its number from [QP.Activate]. It never fails, and cannot be failed or reset.
	DCTarget QPType = QPType(driver.DCTarget)
	// SRD is reliable datagrams: sends, writes and reads to any number of peers, which arrive and
	// complete in any order. A request that fails does so alone. Receives have no header.
	SRD QPType = QPType(driver.SRD)
)

// transport returns nil for an unknown type.
func (t QPType) transport() *driver.Transport { return driver.Transports[driver.QPType(t)] }

func (t QPType) String() string {
	if transport := t.transport(); transport != nil {
		return transport.Name
	}
	return nameOf(nil, "QPType", t)
}

func (t QPType) check() error {
	if t.transport() == nil {
		return invalid.Errorf("Type is %d, not %s", uint8(t), transportNames(driver.Transports))
	}
	return nil
}

// transportNames lists the keys of a table as alternatives.
func transportNames[V any](table map[driver.QPType]V) string {
	var names []string
	for _, t := range slices.Sorted(maps.Keys(table)) {
		names = append(names, QPType(t).String())
	}
	return enumerate(names, "or")
}

const (
	defaultDepth    = driver.DefaultDepth
	defaultSGEs     = 2
	defaultInline   = 64
	defaultBindSGEs = 4
)

// QPConfig describes a queue pair. Only one of the CQs is required. The queues
// accept exactly the sizes asked for, on every device. A default is lowered to what
// the device has.
type QPConfig struct {
	_ [0]func()
	// Type is RC by default.
	Type QPType
	// SendCQ and RecvCQ get the completions. If one is nil, the other gets both.
	SendCQ, RecvCQ *CQ
	// SRQ, if set, supplies the receives, and RecvDepth and RecvSGEs must be zero.
	SRQ *SRQ
	// XRCDomain is for an XRCRecv.
	XRCDomain *XRCDomain

	// SendDepth and RecvDepth are how many requests can be outstanding. The default is 128.
	// RecvDepth may be [None].
	SendDepth, RecvDepth int
	// SendSGEs and RecvSGEs are how many slices a request can have. The default is 2.
	SendSGEs, RecvSGEs int
	// MaxInline is how many inline bytes a request can have, or None. The default is 64.
	MaxInline int
	// Windows makes room in the send queue for [QP.Bind] and [OpLocalInvalidate].
	Windows bool
	// BindSGEs is how many slices [QP.BindList] can take, with Windows. The default is 4.
	BindSGEs int
	// ScatterToCQE lets the adapter put a short payload into the completion itself,
	// which spares it a write on the bus: a message, or the result of a read or an
	// atomic, of up to 32 bytes, or 64 with [CQConfig.WideEntries]. Polling then copies
	// it, so it is in place only once it has been polled, even for a later request with
	// [Fence]. So short a read or atomic takes an entry of [CQConfig.Depth] even if it is
	// [Unsignaled]. On every device, such a QP refuses with [ErrAccess] to fill memory that
	// the CPU cannot write, such as a dma-buf, and its SRQ must have the option too.
	ScatterToCQE bool
	// SingleOwner must be as in the CQs and the SRQ. See [CQConfig.SingleOwner].
	SingleOwner bool

	// Port is the local port. The default is [Device.DefaultPort].
	Port int
	// Source selects the address that [QP.Endpoint] presents. By default the
	// library chooses, as [Device.SourceGID] describes.
	Source GIDEntry
	// PKeyIndex selects the partition; see [Device.PKeys].
	PKeyIndex int
	// QKey is what datagrams to a UD or SRD QP must carry.
	QKey QKey
	// DCKey is what requests to a DC target must carry.
	DCKey DCKey
}

// lanes is what Poll's fast path needs of a QP. It has an allocation of its own, of
// whole cache lines: one for sends, one for receives and one for slotted queues and the slow path.
type lanes struct {
	send progress
	// requests is the send queue's.
	requests []uint16
	recv     progress
	srq      *SRQ
	received received
	// slottedSend and slottedRecv are nil for a queue that has no slots.
	slottedSend, slottedRecv *workQueue
	owner                    *QP
	_                        [40]byte
}

// QP is a queue pair. It is safe for concurrent use, unless created with SingleOwner.
type QP struct {
	provider driver.QP
	// slotted is the provider again, if the send queue has slots.
	slotted driver.SlottedQP
	number  atomic.Uint32
	// failed says that the QP is known to be in the error state.
	failed atomic.Bool
	config QPConfig
	send   sendQueue
	recv   workQueue
	lanes  *lanes

	transport *driver.Transport
	index     driver.Index
	psn       PSN
	// none has None where that was asked for, since config has zero there.
	none struct{ recvDepth, inline int }
	pd   *PD
	port atomic.Int32

	// waiters wait for the QP's sends, and are woken if it is reset or closed.
	waiters waiters
	// lastReceive is woken by EventLastReceive.
	lastReceive signal
	failure     failure
	// untended says that a call of tend found controlMu taken.
	untended atomic.Bool

	// The ledger's mutex guards these. bound has the type 2 windows bound through the QP.
	inAiling link[*QP]
	bound    list[*MW]
	dropped  chan struct{}
	freed    bool

	// controlMu orders the control calls on this QP, and guards the rest.
	controlMu sync.Mutex
	state     QPState
	// presented is the address in the last Endpoint or connection, if any.
	presented GIDEntry
	// mtu is that of a DC QP that is active.
	mtu MTU
	// depths are those of a managed QP, as its two ends have settled them.
	depths struct{ reads, serves int }
	groups map[group]struct{}
	ece    ECE
	// offered is ece as it was before any negotiation.
	offered ECE
	// repeatError is made by flushReceives.
	repeatError driver.Command
	res         resource
}

// Number returns the QP's number, which its completions carry. A DC target's is zero until it is active.
func (qp *QP) Number() QPN { return QPN(qp.number.Load()) }

// PD returns the domain that the QP was made from.
func (qp *QP) PD() *PD { return qp.pd }

// SendCQ returns the CQ of the QP's sends.
func (qp *QP) SendCQ() *CQ { return qp.config.SendCQ }

// RecvCQ returns the CQ of the QP's receives, which may be the same.
func (qp *QP) RecvCQ() *CQ { return qp.config.RecvCQ }

// Config returns the QP's configuration, with the defaults filled in.
func (qp *QP) Config() QPConfig {
	config := qp.config
	config.RecvDepth, config.MaxInline = cmp.Or(config.RecvDepth, qp.none.recvDepth), cmp.Or(config.MaxInline, qp.none.inline)
	return config
}

// control runs a control call that reads or changes the QP's state.
func (qp *QP) control(op string, call func() error) error {
	return qp.res.control(op, func() error {
		qp.controlMu.Lock()
		defer qp.unlockControl()
		return call()
	})
}
