package simkernel

import (
	"bytes"
	"errors"
	"slices"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
)

// frameQueues is what a raw packet QP has beside its send queue, whose number is the QP's.
type frameQueues struct {
	// receive is zero if there is no such queue.
	receive uint32
	state   engine.State
}

func (n *node) createFrameQueues(q *qp, both engine.QPConfig, sendRing uint64) (destroy func(uint32) error, err error) {
	send := engine.FrameQueueConfig{QPConfig: both, PD: q.pd, TransportDomain: n.number}
	receive := send
	send.Buffer, send.RQ, receive.SendBlocks = engine.Contiguous(sendRing), engine.ReceiveRing{}, 0
	q.frames = new(frameQueues)
	if q.number, err = n.engine.CreateFrameQueue(send); err != nil || both.RQ.Stride == 0 {
		return n.engine.DestroyQP, err
	}
	if q.frames.receive, err = n.engine.CreateFrameQueue(receive); err != nil {
		return nil, errors.Join(err, n.engine.DestroyQP(q.number))
	}
	return func(number uint32) error {
		return errors.Join(n.engine.DestroyQP(number), n.engine.DestroyQP(q.frames.receive))
	}, nil
}

// moveFrameQueues follows modify_raw_packet_qp in hw/mlx5/qp.c.
func (n *node) moveFrameQueues(q *qp, to uint8) error {
	send, receive := engine.StateReset, engine.StateRTS
	switch to {
	case stateReset:
		receive = engine.StateReset
	case stateRTS:
		send = engine.StateRTS
	case kernel.StateError:
		send, receive = engine.StateError, engine.StateError
	}
	for state, code := range states {
		if code == to {
			q.frames.state = state
		}
	}
	err := n.engine.MoveFrameQueue(q.number, send)
	if err == nil && q.frames.receive != 0 {
		err = n.engine.MoveFrameQueue(q.frames.receive, receive)
	}
	return err
}

func (n *node) createFlow(c ioctl.Call) (err error) {
	if n.flowTable == 0 {
		if n.flowTable, err = n.engine.CreateFlowTable(0, 0); err != nil {
			return err
		}
		if err := n.engine.SetRootTable(n.flowTable); err != nil {
			return err
		}
	}
	request := ioctl.Input[abi.CreateFlow](c, coreIn)
	rule := engine.Rule{Receivers: []engine.Receiver{{Queue: n.qps[kernel.Handle(request.QPHandle)].frames.receive, TransportDomain: n.number}}}
	for specs := c.Room(coreIn)[abi.Size[abi.CreateFlow]():]; len(specs) != 0; {
		header := abi.View[abi.FlowSpecHdr](specs)
		filters := specs[abi.Size[abi.FlowSpecHdr]():header.Size]
		describe(&rule.Value, kernel.Layer(header.Type), filters, filters[len(filters)/2:], false)
		describe(&rule.Mask, kernel.Layer(header.Type), filters[len(filters)/2:], filters[len(filters)/2:], true)
		specs = specs[header.Size:]
	}
	index := uint32(request.FlowAttr.Priority)<<28 | uint32(n.lastHandle)&(1<<28-1)
	if err := n.engine.SetRule(n.flowTable, index, rule); err != nil {
		return err
	}
	handle := n.add(func() error { return n.engine.DeleteRule(n.flowTable, index) })
	ioctl.Output(c, coreOut, abi.CreateFlowResp{FlowHandle: uint32(handle)})
	return nil
}

// The offsets of mlx5_ifc_fte_match_set_lyr_2_4_bits.
const (
	sourceMACAt, etherTypeAt, destinationMACAt, vlanAt = 0, 6, 8, 14
	protocolAt, tagsAt, tcpPortsAt, udpPortsAt         = 16, 18, 20, 28
	sourceEnd, destinationEnd                          = 48, 64
)

// describe puts a layer's value or mask into the adapter's terms, as parse_flow_attr in hw/mlx5/fs.c does.
func describe(h *engine.Headers, layer kernel.Layer, filter, mask []byte, isMask bool) {
	const tagged = 0x80
	// imply sets a field that follows from the layer itself.
	imply := func(at int, value ...byte) {
		if isMask {
			value = bytes.Repeat([]byte{0xff}, len(value))
		}
		copy(h[at:], value)
	}
	addresses := func(source, destination []byte, protocol byte) {
		copy(h[sourceEnd-len(source):], source)
		copy(h[destinationEnd-len(destination):], destination)
		h[protocolAt] = protocol
	}
	ports := func(at int, protocol byte) {
		f := abi.View[abi.FlowTCPUDPFilter](filter)
		copy(h[at:], slices.Concat(f.SrcPort[:], f.DstPort[:]))
		imply(protocolAt, protocol)
	}
	switch layer {
	case kernel.LayerEthernet:
		f := abi.View[abi.FlowEthFilter](filter)
		copy(h[sourceMACAt:], f.SrcMAC[:])
		copy(h[etherTypeAt:], f.EtherType[:])
		copy(h[destinationMACAt:], f.DstMAC[:])
		copy(h[vlanAt:], f.VlanTag[:])
		if abi.View[abi.FlowEthFilter](mask).VlanTag != [2]byte{} {
			h[tagsAt] |= tagged
		}
	case kernel.LayerIPv4:
		f := abi.View[abi.FlowIpv4Filter](filter)
		addresses(f.SrcIP[:], f.DstIP[:], f.Proto)
		imply(etherTypeAt, 0x08, 0x00)
	case kernel.LayerIPv6:
		f := abi.View[abi.FlowIpv6Filter](filter)
		addresses(f.SrcIP[:], f.DstIP[:], f.NextHdr)
		imply(etherTypeAt, 0x86, 0xdd)
	case kernel.LayerTCP:
		ports(tcpPortsAt, 6)
	case kernel.LayerUDP:
		ports(udpPortsAt, 17)
	}
}
