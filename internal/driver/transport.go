package driver

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/kernel"
)

// QPType names a transport. Only [Transports] knows what each name means.
type QPType uint8

// The transports, numbered as in libibverbs, which has one number for all from 128 on.
const (
	RC          QPType = 2
	UC          QPType = 3
	UD          QPType = 4
	RawPacket   QPType = 8
	XRCSend     QPType = 9
	XRCRecv     QPType = 10
	DCInitiator QPType = 128
	DCTarget    QPType = 129
	SRD         QPType = 130
)

// Transport describes a type of queue pair.
type Transport struct {
	Name string
	// KernelType is its number in enum ib_uverbs_qp_type.
	KernelType uint8
	// Feature is what a device needs for it.
	Feature Features
	// Operations is empty if the QP has no send queue.
	Operations Operations
	// Needs has the operations for which a device needs a further feature, on this transport alone.
	Needs      map[Opcode]Features
	Receiving  Receiving
	Addressing Addressing
	Order      Order
	// Peer is the type at the other end of a connection.
	Peer QPType
	// OnePacket limits a message to the port's MTU.
	OnePacket bool
	// BareTransfers says that a read or write has one slice, which is not empty, and no inline bytes.
	BareTransfers bool
	// Header is how many bytes of each receive go before the message.
	Header    int
	Multicast bool
	// Moves has the moves that take attributes. Besides these, any state can be
	// reset, and any but that can move to the error state.
	Moves map[Move]MoveRule
	// Unstoppable says that it has only those moves, and never fails. The device
	// first hears of it, and gives it its number, in the move to RTR.
	Unstoppable bool
	// Managed says that the kernel's connection manager connects it, once: it cannot be reset.
	// Its move to RTS tells the library that this has happened.
	Managed bool
}

// Receiving is where a QP's receives come from.
type Receiving uint8

// The sources of receives.
const (
	// OwnOrShared is a queue of the QP's own, or an SRQ.
	OwnOrShared Receiving = iota
	OwnOnly
	SharedOnly
	// FromDomain is whichever SRQ of the QP's XRC domain a request names. Such a QP has no PD or CQ.
	FromDomain
	NoReceives
)

// Addressing is how a request finds its peer.
type Addressing uint8

// The kinds of addressing.
const (
	// Connected sends every request to the QP's one peer.
	Connected Addressing = iota
	// ConnectedToSRQ is Connected, with one of the peer's SRQs named in each request.
	ConnectedToSRQ
	// Datagram takes a [Destination] with each request.
	Datagram
	// Frame leaves it to the Ethernet header that each message starts with.
	Frame
)

// HasPeer reports whether a QP has a connection.
func (a Addressing) HasPeer() bool { return a == Connected || a == ConnectedToSRQ }

// FrameHeader is the length of an Ethernet header with a VLAN tag. Some adapters need
// the CPU to copy that much of a frame, so no frame is shorter.
const FrameHeader = 18

// Order is the order in which a queue's requests complete.
type Order uint8

// The orders.
const (
	// Ordered means that a completion ends every earlier request too, and that a
	// failure stops the queue.
	Ordered Order = iota
	// Slotted means that each request has a completion of its own, at any time,
	// and that one may fail alone.
	Slotted
)

// State is a QP's state: enum ib_qp_state, plus one.
type State uint8

// The states.
const (
	StateReset State = iota + 1
	StateInit
	StateRTR
	StateRTS
	StateSQD
	StateSQE
	StateError
)

// Move is a change of state, or of attributes within one.
type Move struct{ From, To State }

// MoveRule lists the attributes of a move.
type MoveRule struct{ Required, Optional kernel.AttrMask }

// Attrs returns all that the transport's moves set.
func (t *Transport) Attrs() (all kernel.AttrMask) {
	for _, rule := range t.Moves {
		all |= rule.Required | rule.Optional
	}
	return all
}

// Takes reports whether some move of the transport sets attr.
func (t *Transport) Takes(attr kernel.AttrMask) bool { return t.Attrs()&attr != 0 }

var (
	sends    = OperationsOf(OpSend, OpSendImm)
	writes   = OperationsOf(OpWrite, OpWriteImm)
	fetches  = OperationsOf(OpRead, OpCompareSwap, OpFetchAdd)
	windowed = OperationsOf(OpBind, OpLocalInvalidate)
)

// Transports is the table of transports.
var Transports = map[QPType]*Transport{
	RC: {
		Name: "RC", KernelType: abi.IB_UVERBS_QPT_RC, Feature: FeatureRC, Peer: RC,
		Operations: sends | writes | fetches | windowed | OperationsOf(OpSendInvalidate, OpAtomicWrite, OpFlush),
		Moves:      standardMoves(connectedAttrs|reliableAttrs, kernel.AttrPort|kernel.AttrPath),
	},
	UC: {
		Name: "UC", KernelType: abi.IB_UVERBS_QPT_UC, Feature: FeatureUC, Peer: UC, Operations: sends | writes | windowed,
		// The kernel adds the port to a new path, and then refuses it.
		Moves: standardMoves(connectedAttrs, 0),
	},
	UD: {
		Name: "UD", KernelType: abi.IB_UVERBS_QPT_UD, Feature: FeatureUD, Operations: sends,
		Addressing: Datagram, OnePacket: true, Header: GRHLen, Multicast: true,
		Moves: standardMoves(kernel.AttrQKey, 0),
	},
	XRCSend: {
		Name: "XRCSend", KernelType: abi.IB_UVERBS_QPT_XRC_INI, Feature: FeatureXRC, Peer: XRCRecv,
		Operations: sends | writes | fetches, Receiving: NoReceives, Addressing: ConnectedToSRQ,
		Moves: standardMoves(connectedAttrs|requesterAttrs, kernel.AttrPort|kernel.AttrPath),
	},
	XRCRecv: {
		Name: "XRCRecv", KernelType: abi.IB_UVERBS_QPT_XRC_TGT, Feature: FeatureXRC, Peer: XRCSend, Receiving: FromDomain,
		Moves: standardMoves(connectedAttrs|responderAttrs|kernel.AttrAckTimeout, kernel.AttrPort|kernel.AttrPath),
	},
	// The moves of these two follow modify_dci_qp_is_ok and mlx5_ib_modify_dct in hw/mlx5/qp.c.
	DCInitiator: {
		Name: "DCInitiator", KernelType: abi.IB_UVERBS_QPT_DRIVER, Feature: FeatureDC,
		Operations: sends | writes | fetches, Receiving: NoReceives, Addressing: Datagram,
		Moves: map[Move]MoveRule{
			{StateReset, StateInit}: {Required: kernel.AttrPort | kernel.AttrPKeyIndex},
			{StateInit, StateInit}:  {Optional: kernel.AttrPort | kernel.AttrPKeyIndex},
			{StateInit, StateRTR}:   {Required: kernel.AttrMTU, Optional: kernel.AttrPKeyIndex | kernel.AttrPath},
			{StateRTR, StateRTS}:    {Required: kernel.AttrSendPSN | requesterAttrs},
		},
	},
	DCTarget: {
		Name: "DCTarget", KernelType: abi.IB_UVERBS_QPT_DRIVER, Feature: FeatureDC,
		Receiving: SharedOnly, Addressing: Datagram, Unstoppable: true,
		Moves: map[Move]MoveRule{
			{StateReset, StateInit}: {Required: kernel.AttrPort | kernel.AttrPKeyIndex | kernel.AttrAccess},
			{StateInit, StateRTR}:   {Required: kernel.AttrMTU | kernel.AttrPath | kernel.AttrRNRTimer},
		},
	},
	// Its moves follow srd_qp_state_table in hw/efa/efa_verbs.c.
	SRD: {
		Name: "SRD", KernelType: abi.IB_UVERBS_QPT_DRIVER, Feature: FeatureSRD, Operations: sends | writes | OperationsOf(OpRead),
		Receiving: OwnOnly, Addressing: Datagram, Order: Slotted, BareTransfers: true,
		Needs: map[Opcode]Features{OpRead: FeatureSRDRead, OpWrite: FeatureSRDWrite, OpWriteImm: FeatureSRDWrite},
		Moves: map[Move]MoveRule{
			{StateReset, StateInit}: {Required: kernel.AttrPort | kernel.AttrPKeyIndex | kernel.AttrQKey},
			{StateInit, StateInit}:  {Optional: kernel.AttrPort | kernel.AttrPKeyIndex | kernel.AttrQKey},
			{StateInit, StateRTR}:   {Optional: kernel.AttrPKeyIndex | kernel.AttrQKey},
			{StateRTR, StateRTS}:    {Required: kernel.AttrSendPSN, Optional: kernel.AttrQKey | kernel.AttrRNRRetries},
			{StateRTS, StateRTS}:    {Optional: kernel.AttrQKey},
		},
	},
	RawPacket: {
		Name: "RawPacket", KernelType: abi.IB_UVERBS_QPT_RAW_PACKET, Feature: FeatureRawPacket,
		Operations: OperationsOf(OpSend), Receiving: OwnOnly, Addressing: Frame,
		Moves: map[Move]MoveRule{{StateReset, StateInit}: {Required: kernel.AttrPort}, {StateInit, StateRTR}: {}, {StateRTR, StateRTS}: {}},
	},
}

// OverTCP is RC as iWARP has it (RFC 5040).
var OverTCP = &Transport{
	Name: "iWARP RC", KernelType: abi.IB_UVERBS_QPT_RC, Feature: FeatureRC, Operations: Transports[RC].Operations, Managed: true,
	Moves: map[Move]MoveRule{
		{StateReset, StateInit}: {Required: kernel.AttrPort | kernel.AttrAccess},
		{StateInit, StateRTS}:   {Required: kernel.AttrReadDepth | kernel.AttrResponderDepth},
	},
}

// GRHLen is the length of a global route header.
const GRHLen = 40

const (
	commonAttrs    = kernel.AttrPort | kernel.AttrPKeyIndex | kernel.AttrSendPSN | kernel.AttrNotifyDrained
	connectedAttrs = kernel.AttrAccess | kernel.AttrPath | kernel.AttrMTU | kernel.AttrPeerQP | kernel.AttrRecvPSN
	responderAttrs = kernel.AttrResponderDepth | kernel.AttrRNRTimer
	requesterAttrs = kernel.AttrAckTimeout | kernel.AttrRetries | kernel.AttrRNRRetries | kernel.AttrReadDepth
	reliableAttrs  = responderAttrs | requesterAttrs
)

// standardMoves follows qp_state_table in the kernel's core/verbs.c, for a transport
// that has its own attributes beside the common ones. It may change those in
// rerouting while it is drained.
func standardMoves(own, rerouting kernel.AttrMask) map[Move]MoveRule {
	const (
		local   = kernel.AttrPKeyIndex | kernel.AttrAccess | kernel.AttrQKey
		running = kernel.AttrAccess | kernel.AttrQKey | kernel.AttrRNRTimer
	)
	rule := func(required, optional kernel.AttrMask) MoveRule {
		return MoveRule{required & (commonAttrs | own), optional & (commonAttrs | own)}
	}
	return map[Move]MoveRule{
		{StateReset, StateInit}: rule(kernel.AttrPort|local, 0),
		{StateInit, StateInit}:  rule(0, kernel.AttrPort|local),
		{StateInit, StateRTR}:   rule(connectedAttrs&^kernel.AttrAccess|responderAttrs, local),
		{StateRTR, StateRTS}:    rule(kernel.AttrSendPSN|requesterAttrs, running),
		{StateRTS, StateRTS}:    rule(0, running),
		{StateRTS, StateSQD}:    rule(0, kernel.AttrNotifyDrained),
		{StateSQD, StateSQD}:    rule(0, local|rerouting|reliableAttrs),
		{StateSQD, StateRTS}:    rule(0, running),
		{StateSQE, StateRTS}:    rule(0, running),
	}
}
