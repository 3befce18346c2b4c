package engine

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// MaxFrame is the longest Ethernet frame that a port can be set to carry.
const MaxFrame = 10000

// FrameQueueConfig describes an Ethernet send or receive queue. A raw packet QP is one of each.
type FrameQueueConfig struct {
	// QPConfig has one ring. The kernel's queues are born ready and carry nothing:
	// what is sent on them only completes, and they need no ring to receive.
	QPConfig
	PD              uint32
	TransportDomain uint32 // of a send queue
	StripVLAN       bool   // for a receive queue
}

// CreateFrameQueue returns the new queue's number, which is among those of QPs.
func (d *Device) CreateFrameQueue(config FrameQueueConfig) (uint32, error) {
	d.lock()
	defer d.unlock()
	config.Transport = Frames
	q := d.newQP(config.QPConfig)
	q.transportDomain, q.stripsVLAN = config.TransportDomain, config.StripVLAN
	q.attr = QPAttr{PD: config.PD, Path: Path{Port: 1}, LogMaxMessage: LogMaxMessage}
	if q.Kernel {
		q.state = StateRTS
	} else if !q.port().Ethernet || q.SRQ != 0 || (q.SendBlocks == 0) == (q.RQ.Stride == 0) {
		return 0, fmt.Errorf("%w: a frame queue has one ring, and an Ethernet port", ErrParameter)
	}
	if err := q.checkRings(); err != nil {
		return 0, err
	}
	return q.register()
}

// MoveFrameQueue puts a queue in the reset, ready (RTS) or error state. Only a reset leads out of the last.
func (d *Device) MoveFrameQueue(number uint32, to State) error {
	d.lock()
	defer d.unlock()
	q, err := d.qps.get(number)
	switch {
	case err != nil:
		return err
	case q.Transport != Frames:
		return fmt.Errorf("%w: %#x is no frame queue", ErrNoObject, number)
	case q.Kernel:
	case to == StateError:
		q.fail()
	case to == StateReset:
		attr := q.attr
		q.reset()
		q.attr = attr
	case to == StateRTS && q.state != StateError:
		q.state = to
	default:
		return ErrState
	}
	return nil
}

// SetFrameSize sets the longest frame that a port carries, with its check sequence.
func (d *Device) SetFrameSize(number, size int) error {
	return d.withPort(number, func(p *port) error {
		p.FrameSize = min(size, MaxFrame)
		return nil
	})
}

// struct mlx5_wqe_eth_seg. The frame starts with the bytes that it holds inline.
var (
	ethTransportChecksum = ifc.Bits(0x20, 1)
	ethNetworkChecksum   = ifc.Bits(0x21, 1)
	ethInlineSize        = ifc.Octets(12, 2)
)

const (
	checkSequenceSize = 4
	minFrame          = 60 // on a wire, without the check sequence
)

// ethSize returns the size of the Ethernet segment that starts a list of segments.
func ethSize(segments []byte) int {
	if len(segments) < segmentSize {
		return segmentSize
	}
	return (ethInlineSize.End() + ethInlineSize.Int(segments) + segmentSize - 1) / segmentSize * segmentSize
}

// sendFrame offers a frame to every adapter of the fabric, its own too.
func (q *qp) sendFrame(m *message, eth []byte) syndrome {
	scratch, from := &q.dev.fabric.scratch, q.port()
	inline := eth[ethInlineSize.End():][:ethInlineSize.Int(eth)]
	m.length += uint64(len(inline))
	if m.length < ethernetSize {
		return localLength
	}
	if from.down || m.length+checkSequenceSize > uint64(from.FrameSize) || q.dev.interfere(m) {
		return success
	}
	frame := scratch.frame[:m.length]
	copy(frame, inline)
	spans{frame}.copyFrom(len(inline), m.local...)
	p := &scratch.packet
	p.parse(frame)
	p.insertChecksums(ethNetworkChecksum.Bool(eth), ethTransportChecksum.Bool(eth))
	m.spoil(spans{frame})
	q.dev.steer(q.dev.root, -1, p, q)

	p.frame = scratch.frame[:max(len(frame), minFrame)]
	clear(p.frame[len(frame):])
	for _, d := range q.dev.fabric.devices {
		if d != q.dev && d.ports[0].hears(from) && len(frame)+checkSequenceSize <= d.ports[0].FrameSize {
			d.steer(d.root, -1, p, q)
		}
	}
	return success
}

// receiveFrame drops a frame unless q is a receive queue that is ready for it.
func (q *qp) receiveFrame(p *packet, tag uint32) {
	if q.Transport != Frames || q.state != StateRTS {
		return
	}
	r, ok := q.takeReceive(nil)
	if !ok {
		return
	}
	e := completion{kind: cqeSend}
	entry, rest := e.entry[:], p.frame[2*macSize:]
	if q.stripsVLAN && matchTagged.Bool(p.headers[:]) {
		cqeStripped.SetBool(entry, true)
		cqeVLAN.Set(entry, matchVLAN.Get(p.headers[:]))
		rest = rest[vlanSize:]
	}
	length := uint64(2*macSize + len(rest))
	switch target, s := q.scatter(r, length); s {
	case success:
		target.copyFrom(0, p.frame[:2*macSize], rest)
		q.bus.scatter(r.list, length)
		p.describe(entry)
		cqeByteCount.Set(entry, length)
		cqeQP.Set(entry, uint64(tag))
		q.complete(q.receiveCQ, q.UserIndex, &e, r.counter, success)
	case localLength:
		// The queue goes on: see cqe_syndrome_needs_recover in mlx5e.
		q.completeReceive(r, &completion{kind: cqeResponseError}, s)
	default:
		q.failReceive(r, s)
	}
}
