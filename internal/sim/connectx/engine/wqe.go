package engine

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// The authority for this file is include/linux/mlx5/qp.h.

const (
	segmentSize = 16 // the unit of a WQE's size
	blockSize   = 64 // the unit of a send ring
)

func blocksFor(bytes int) int { return (bytes + blockSize - 1) / blockSize }

// struct mlx5_wqe_ctrl_seg, which starts every send WQE.
var (
	ctrlModifier  = ifc.Octets(0, 1)
	ctrlIndex     = ifc.Octets(1, 2)
	ctrlOpcode    = ifc.Octets(3, 1)
	ctrlQP        = ifc.Octets(4, 3)
	ctrlSegments  = ifc.Bits(0x3a, 6)
	ctrlSignaled  = ifc.Bits(0x5c, 1)
	ctrlSolicited = ifc.Bits(0x5e, 1)
	ctrlImmediate = ifc.Octets(12, 4) // or the key to invalidate or modify
)

// struct mlx5_wqe_raddr_seg and struct mlx5_wqe_atomic_seg.
var (
	remoteAddress = ifc.Octets(0, 8)
	remoteKey     = ifc.Octets(8, 4)
	atomicOperand = ifc.Octets(0, 8)
	atomicCompare = ifc.Octets(8, 8)
)

// struct mlx5_av, the destination of a datagram or a DC request.
var (
	avAccessKey  = ifc.Octets(0, 8) // DC's, in place of the Q_Key
	avQKey       = ifc.Octets(0, 4)
	avExtended   = ifc.Bits(0x40, 1)
	avQP         = ifc.Octets(9, 3)
	avSL         = ifc.Bits(0x64, 4)
	avSourceBits = ifc.Bits(0x69, 7)
	avLID        = ifc.Octets(14, 2) // on RoCE v2, the UDP source port
	avMAC        = ifc.Octets(20, 6)
	avClass      = ifc.Octets(26, 1)
	avHopLimit   = ifc.Octets(27, 1)
	avGRH        = ifc.Bits(0xe1, 1)
	avGIDIndex   = ifc.Bits(0xe4, 8)
	avFlowLabel  = ifc.Bits(0xec, 20)
	avGID        = ifc.Octets(32, 16)
	avSize       = avGID.End()
)

// struct mlx5_wqe_data_seg, which struct mlx5_klm and an inline header mirror.
var (
	dataInline  = ifc.Bits(0, 1)
	dataCount   = ifc.Bits(1, 31)
	dataKey     = ifc.Octets(4, 4)
	dataAddress = ifc.Octets(8, 8)
)

// xrcSRQ is the only field of struct mlx5_wqe_xrc_seg.
var xrcSRQ = ifc.Octets(0, 4)

// srqNext is the link in struct mlx5_wqe_srq_next_seg, which starts an SRQ's WQE.
var srqNext = ifc.Octets(2, 2)

// EndOfList is the key that ends a receive's scatter list early.
const EndOfList = 0x100

// pointer is a range of memory under a key.
type pointer struct {
	key             uint32
	address, length uint64
}

func decodePointer(segment []byte) pointer {
	length := dataCount.Get(segment)
	if length == 0 {
		length = 1 << dataCount.Width // 2 GiB
	}
	return pointer{dataKey.Uint32(segment), dataAddress.Get(segment), length}
}

// inlineBytes splits an inline segment off a list. It reports false if the
// bytes run past the list's end.
func inlineBytes(list []byte) (data, rest []byte, ok bool) {
	header, count := dataCount.End(), dataCount.Int(list)
	if count > len(list)-header {
		return nil, nil, false
	}
	padded := (header + count + segmentSize - 1) / segmentSize * segmentSize
	return list[header:][:count], list[padded:], true
}

type opcode uint8

const (
	opNop            opcode = 0x00
	opSendInvalidate opcode = 0x01
	opWrite          opcode = 0x08
	opWriteImmediate opcode = 0x09
	opSend           opcode = 0x0a
	opSendImmediate  opcode = 0x0b
	opRead           opcode = 0x10
	opCompareSwap    opcode = 0x11
	opFetchAdd       opcode = 0x12
	opUMR            opcode = 0x25
)

// operation is what the engine knows of an opcode.
type operation struct {
	name       string
	transports []Transport
	// right is what the remote key must grant; zero if there is no remote address.
	right Access
	// received is how the receive that it consumes completes; zero if it consumes none.
	received cqeOpcode
}

var (
	reliable  = []Transport{RC, XRC, DCI}
	connected = []Transport{RC, UC, XRC}
	writing   = []Transport{RC, UC, XRC, DCI}
	messaging = []Transport{RC, UC, XRC, DCI, UD, SMI, GSI}

	operations = map[opcode]operation{
		opNop:            {name: "NOP", transports: append([]Transport{KeyUpdates, Frames}, messaging...)},
		opUMR:            {name: "UMR", transports: append([]Transport{KeyUpdates}, writing...)},
		opSend:           {name: "SEND", transports: append([]Transport{Frames}, messaging...), received: cqeSend},
		opSendImmediate:  {name: "SEND_IMM", transports: messaging, received: cqeSendImmediate},
		opSendInvalidate: {name: "SEND_INVAL", transports: writing, received: cqeSendInvalidate},
		opWrite:          {name: "RDMA_WRITE", transports: writing, right: RemoteWrite},
		opWriteImmediate: {name: "RDMA_WRITE_IMM", transports: writing, right: RemoteWrite, received: cqeWriteImmediate},
		opRead:           {name: "RDMA_READ", transports: reliable, right: RemoteRead},
		opCompareSwap:    {name: "ATOMIC_CS", transports: reliable, right: RemoteAtomic},
		opFetchAdd:       {name: "ATOMIC_FA", transports: reliable, right: RemoteAtomic},
	}
)

// fetches reports whether data flows back to the requester.
func (o operation) fetches() bool { return o.right&(RemoteRead|RemoteAtomic) != 0 }

func (o opcode) String() string {
	if known, ok := operations[o]; ok {
		return known.name
	}
	return fmt.Sprintf("%#02x", uint8(o))
}

// wqe is a send WQE, unwrapped from its ring. It holds at least a control segment.
type wqe []byte

func (w wqe) opcode() opcode { return opcode(ctrlOpcode.Get(w)) }

// parts is a WQE cut into its segments. Those that it does not have are empty.
type parts struct {
	av, xrc, eth, remote, atomic, data []byte
}

// split reports false if w is too short for its operation.
func (w wqe) split(t Transport, o operation) (p parts, ok bool) {
	var av, xrc, eth, remote, atomic int
	switch {
	case t.addressed():
		av = avSize
	case t == XRC:
		xrc = segmentSize
	case t == Frames:
		eth = ethSize(w[segmentSize:])
	}
	if o.right != 0 {
		remote = segmentSize
	}
	if o.right == RemoteAtomic {
		atomic = segmentSize
	}
	rest := w[segmentSize:]
	if len(rest) < av+xrc+eth+remote+atomic {
		return parts{}, false
	}
	p.av, rest = rest[:av], rest[av:]
	p.xrc, rest = rest[:xrc], rest[xrc:]
	p.eth, rest = rest[:eth], rest[eth:]
	p.remote, rest = rest[:remote], rest[remote:]
	p.atomic, p.data = rest[:atomic], rest[atomic:]
	return p, true
}

func decodeAV(av []byte) Path {
	return Path{
		LID:          uint16(avLID.Get(av)),
		SourceBits:   uint8(avSourceBits.Get(av)),
		SL:           uint8(avSL.Get(av)),
		GRH:          avGRH.Bool(av),
		GID:          [16]byte(avGID.Bytes(av)),
		GIDIndex:     avGIDIndex.Int(av),
		TrafficClass: uint8(avClass.Get(av)),
		HopLimit:     uint8(avHopLimit.Get(av)),
		FlowLabel:    avFlowLabel.Uint32(av),
		MAC:          [6]byte(avMAC.Bytes(av)),
	}
}
