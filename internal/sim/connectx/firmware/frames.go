package firmware

import (
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// The contexts of an SQ and an RQ, which are alike in most of these.
var (
	queueState     = ifc.Bits(0x108, 4)
	queueTimestamp = ifc.Bits(0x11a, 2)
	queueIndex     = ifc.Bits(0x128, 24)
	queueCQ        = ifc.Bits(0x148, 24)

	sendQueueTIS = ifc.Bits(0x268, 24)

	receiveQueueKeepsFCS  = ifc.Bits(0x102, 1)
	receiveQueueKeepsVLAN = ifc.Bits(0x103, 1)
	receiveQueueShared    = ifc.Bits(0x104, 4)
)

// queueStates are MLX5_SQC_STATE_* and MLX5_RQC_STATE_*.
var queueStates = map[uint64]engine.State{0: engine.StateReset, 1: engine.StateRTS, 3: engine.StateError}

// frameQueue reads what both kinds have. A queue in no PD is the kernel's too: Linux 6.12
// probes for write combining on one.
func (f *Firmware) frameQueue(r request) engine.FrameQueueConfig {
	context := wqContext.Bytes(r.in)
	pd := ifc.WQPD.Uint32(context)
	return engine.FrameQueueConfig{PD: pd, QPConfig: engine.QPConfig{
		Buffer:    wqPages(r.in),
		Record:    ifc.WQRecord.Get(context),
		UserIndex: queueIndex.Uint32(r.in),
		RealTime:  queueTimestamp.Get(r.in) == realTimeFormat,
		Kernel:    f.domains[pd] == nil || f.domains[pd].kernel,
	}}
}

func (f *Firmware) createSendQueue(r request) error {
	config, context := f.frameQueue(r), wqContext.Bytes(r.in)
	config.UAR, config.SendBlocks, config.SendCQ = ifc.WQUAR.Uint32(context), 1<<ifc.WQLogSize.Get(context), queueCQ.Uint32(r.in)
	config.TransportDomain = f.senders[sendQueueTIS.Uint32(r.in)]
	return f.createFrameQueue(r, config)
}

func (f *Firmware) createReceiveQueue(r request) error {
	const cyclic = 1
	config, context := f.frameQueue(r), wqContext.Bytes(r.in)
	if config.Kernel {
		return f.createFrameQueue(r, config)
	}
	if ifc.WQType.Get(context) != cyclic || receiveQueueKeepsFCS.Bool(r.in) || receiveQueueShared.Bool(r.in) {
		return engine.ErrParameter
	}
	config.RQ = engine.ReceiveRing{LogSize: ifc.WQLogSize.Int(context), Stride: 1 << ifc.WQLogStride.Get(context)}
	config.ReceiveCQ, config.StripVLAN = queueCQ.Uint32(r.in), !receiveQueueKeepsVLAN.Bool(r.in)
	return f.createFrameQueue(r, config)
}

func (f *Firmware) createFrameQueue(r request, config engine.FrameQueueConfig) error {
	number, err := f.device.CreateFrameQueue(config)
	if err == nil && !config.Kernel {
		f.record(r, ifc.WQ, wqContext.Bytes(r.in), objectField("wqn", number))
	}
	return r.created(number, err)
}

func (f *Firmware) modifyFrameQueue(r request) error {
	to, ok := queueStates[queueState.Get(r.in)]
	if !ok {
		return engine.ErrParameter
	}
	return f.device.MoveFrameQueue(r.object(), to)
}

func (f *Firmware) queryFrameQueue(r request) error {
	state, _, err := f.device.QueryQP(r.object())
	for code, known := range queueStates {
		if known == state {
			queueState.Set(r.out, code)
		}
	}
	return err
}

// The contexts of a TIS and a TIR.
var (
	interfaceDomain = ifc.Bits(0x228, 24)

	tirSpreads      = ifc.Bits(0x120, 4)
	tirQueue        = ifc.Bits(0x1e8, 24)
	tirOwnMulticast = ifc.Bits(0x226, 1)
	tirOwnUnicast   = ifc.Bits(0x227, 1)
)

func (f *Firmware) createTIS(r request) error {
	number := f.nextID()
	f.senders[number] = interfaceDomain.Uint32(r.in)
	return r.created(number, nil)
}

func (f *Firmware) destroyTIS(r request) error {
	delete(f.senders, r.object())
	return nil
}

// createTIR leaves one that spreads frames over queues (RSS) with none. The field
// self_lb_block does the opposite of its name: see create_raw_packet_qp_tir in mlx5_ib.
func (f *Firmware) createTIR(r request) error {
	number := f.nextID()
	receiver := engine.Receiver{
		TransportDomain: interfaceDomain.Uint32(r.in), OwnUnicast: tirOwnUnicast.Bool(r.in), OwnMulticast: tirOwnMulticast.Bool(r.in),
	}
	if !tirSpreads.Bool(r.in) {
		receiver.Queue = tirQueue.Uint32(r.in)
	}
	f.receivers[number] = receiver
	return r.created(number, nil)
}

func (f *Firmware) destroyTIR(r request) error {
	delete(f.receivers, r.object())
	return nil
}
