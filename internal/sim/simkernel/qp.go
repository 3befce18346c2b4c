package simkernel

import (
	"math/bits"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
)

type qp struct {
	number, pd uint32
	transport  engine.Transport
	// The rights that the adapter is given depend on both of these.
	access         uint32
	responderDepth uint8
	// target is a DC target, which the engine hears of only in the move to RTR.
	target *engine.DCTConfig
	// frames is the rest of a raw packet QP.
	frames *frameQueues
}

var transports = map[uint64]engine.Transport{
	abi.IB_UVERBS_QPT_RC: engine.RC, abi.IB_UVERBS_QPT_UC: engine.UC, abi.IB_UVERBS_QPT_UD: engine.UD,
	abi.IB_UVERBS_QPT_XRC_INI: engine.XRC, abi.IB_UVERBS_QPT_DRIVER: engine.DCI, abi.IB_UVERBS_QPT_RAW_PACKET: engine.Frames,
}

func (n *node) createQP(c ioctl.Call) error {
	request := ioctl.Input[abi.Mlx5CreateQP](c, driverIn)
	switch {
	case c.Has(abi.UVERBS_ATTR_CREATE_QP_XRCD_HANDLE):
		return n.createDomainQP(c)
	case request.Flags&abi.MLX5_QP_FLAG_TYPE_DCT != 0:
		return n.createTarget(c, request)
	}
	sendCQ := n.cqs[c.Object(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE)]
	recvCQ := n.cqs[c.Object(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE)]
	r := n.newRecord(request.DBAddr, n.uars[request.BfregIndex])
	config := engine.QPConfig{
		Transport: transports[ioctl.Input[uint64](c, abi.UVERBS_ATTR_CREATE_QP_TYPE)],
		Buffer:    engine.Contiguous(request.BufAddr), SendBlocks: int(request.SQWQECount),
		Record: r.busAddress(), UAR: r.uar.number, UserIndex: request.Uidx,
		SendCQ: sendCQ.number, ReceiveCQ: recvCQ.number, RealTime: sendCQ.realTime,
	}
	if request.Flags&abi.MLX5_QP_FLAG_SCATTER_CQE != 0 && config.Transport != engine.UD {
		config.ScatterReceive = recvCQ.entrySize / 2
	}
	if request.Flags&abi.MLX5_QP_FLAG_ALLOW_SCATTER_CQE != 0 && config.Transport == engine.RC {
		config.ScatterSend = sendCQ.entrySize / 2
	}
	if c.Has(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE) {
		config.SRQ = n.srqs[c.Object(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE)]
	} else if request.RQWQECount != 0 {
		config.RQ = engine.ReceiveRing{LogSize: log2(request.RQWQECount), Stride: 1 << request.RQWQEShift}
	}
	q := &qp{pd: uint32(c.Object(abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE)), transport: config.Transport}
	var err error
	destroy := n.engine.DestroyQP
	// The kernel keeps a domain of its own, with no SRQs, for the sending ends.
	if q.transport == engine.XRC && n.emptyDomain == 0 {
		if n.emptyDomain, err = n.engine.AllocXRCD(); err != nil {
			return err
		}
	}
	if q.transport == engine.XRC {
		config.XRCD = n.emptyDomain
	}
	if q.transport == engine.Frames {
		destroy, err = n.createFrameQueues(q, config, request.SQBufAddr)
	} else {
		q.number, err = n.engine.CreateQP(config)
	}
	if err != nil {
		return err
	}
	r.qp = q.number
	n.announceQP(c, n.addQueue(source{kindQP, q.number}, qpRoute(c), r, destroy), q)
	return nil
}

func qpRoute(c ioctl.Call) route {
	return route{token: ioctl.Input[uint64](c, abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE)}
}

func (n *node) announceQP(c ioctl.Call, handle kernel.Handle, q *qp) {
	n.qps[handle] = q
	c.SetObject(abi.UVERBS_ATTR_CREATE_QP_HANDLE, handle)
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, q.number)
}

// The values of enum ib_qp_state, which the UAPI headers lack.
const stateReset, stateInit, stateRTR, stateRTS, stateSQE = 0, 1, 2, 3, 5

var states = map[engine.State]uint8{
	engine.StateReset: stateReset, engine.StateInit: stateInit, engine.StateRTR: stateRTR, engine.StateRTS: stateRTS,
	engine.StateSendError: stateSQE, engine.StateError: kernel.StateError,
}

type move struct{ from, to uint8 }

// moves has those that take attributes, each with the ones that are optional in it.
var moves = map[move]struct {
	transition engine.Transition
	optional   engine.Optional
}{
	{stateReset, stateInit}: {engine.ResetToInit, 0},
	{stateInit, stateInit}:  {engine.InitToInit, engine.SetAccess | engine.SetPKeyIndex | engine.SetQKey | engine.SetPort},
	{stateInit, stateRTR}:   {engine.InitToRTR, engine.SetAccess | engine.SetPKeyIndex | engine.SetQKey},
	{stateRTR, stateRTS}:    {engine.RTRToRTS, engine.SetAccess | engine.SetQKey | engine.SetRNRTimer},
	{stateRTS, stateRTS}:    {engine.RTSToRTS, engine.SetAccess | engine.SetQKey | engine.SetRNRTimer},
	{stateSQE, stateRTS}:    {engine.SendErrorToRTS, engine.SetAccess | engine.SetQKey | engine.SetRNRTimer},
}

var optionals = map[kernel.AttrMask]engine.Optional{
	kernel.AttrAccess: engine.SetAccess, kernel.AttrResponderDepth: engine.SetAccess, kernel.AttrPKeyIndex: engine.SetPKeyIndex,
	kernel.AttrQKey: engine.SetQKey, kernel.AttrPort: engine.SetPort, kernel.AttrRNRTimer: engine.SetRNRTimer,
}

func (n *node) modifyQP(c ioctl.Call) error {
	r := ioctl.Input[abi.ModifyQP](c, coreIn)
	q, mask := n.qps[kernel.Handle(r.QPHandle)], kernel.AttrMask(r.AttrMask)
	switch {
	case q.target != nil:
		return n.modifyTarget(c, q, &r)
	case q.frames != nil:
		return n.moveFrameQueues(q, r.QPState)
	case r.QPState == stateReset:
		return n.engine.ModifyQP(q.number, engine.ToReset, 0, engine.QPAttr{})
	case r.QPState == kernel.StateError:
		return n.engine.ModifyQP(q.number, engine.ToError, 0, engine.QPAttr{})
	}
	state, _, err := n.engine.QueryQP(q.number)
	if err != nil {
		return err
	}
	m, ok := moves[move{states[state], r.QPState}]
	if !ok {
		return syscall.EINVAL
	}
	var optional engine.Optional
	for attr, bits := range optionals {
		if mask&attr != 0 {
			optional |= bits & m.optional
		}
	}
	changed := *q
	if mask&kernel.AttrAccess != 0 {
		changed.access = r.QPAccessFlags
	}
	if mask&kernel.AttrResponderDepth != 0 {
		changed.responderDepth = r.MaxDestRdAtomic
	}
	attr := changed.decodeAttr(&r)
	if mask&kernel.AttrPath != 0 {
		if attr.Path.MAC, err = n.resolve(r.Dest.DGID); err != nil {
			return err
		}
	}
	if err = n.engine.ModifyQP(q.number, m.transition, optional, attr); err == nil {
		*q = changed
	}
	return err
}

// mtuUnit is the size for which enum ib_mtu would be zero.
const mtuUnit = 128

func mtuCode(mtu int) uint8 { return uint8(bits.Len(uint(mtu/mtuUnit) >> 1)) }

func (q *qp) decodeAttr(r *abi.ModifyQP) engine.QPAttr {
	to := &r.Dest
	attr := engine.QPAttr{
		PD: q.pd, Access: decodeAccess(q.access), QKey: r.Qkey, RemoteQP: r.DestQPNum,
		MTU: mtuUnit << r.PathMTU, LogMaxMessage: engine.LogMaxMessage, SendPSN: r.SQPSN, ReceivePSN: r.RQPSN,
		LogSendReads: log2(uint32(r.MaxRdAtomic)), LogReceiveReads: log2(uint32(r.MaxDestRdAtomic)),
		Retries: int(r.RetryCnt), RNRRetries: int(r.RNRRetry), RNRTimer: r.MinRNRTimer,
		Path: engine.Path{
			Port: int(r.PortNum), PKeyIndex: int(r.PkeyIndex), AckTimeout: r.Timeout, Rate: to.StaticRate, SL: to.SL,
			LID: to.DLID, SourceBits: to.SrcPathBits, GRH: to.IsGlobal != 0, GID: to.DGID, GIDIndex: int(to.SGIDIndex),
			TrafficClass: to.TrafficClass, HopLimit: to.HopLimit, FlowLabel: to.FlowLabel,
		},
	}
	if q.responderDepth == 0 { // set_qpc_atomic_flags
		attr.Access &= engine.RemoteWrite
	}
	if q.transport == engine.UD {
		attr.MTU, attr.LogMaxMessage = portMTU, log2(portMTU)
	}
	return attr
}

func (n *node) queryQP(c ioctl.Call) error {
	q := n.qps[kernel.Handle(ioctl.Input[abi.QueryQP](c, coreIn).QPHandle)]
	state, attr, err := n.engine.QueryQP(q.number)
	switch {
	case q.frames == nil:
	case state != engine.StateError:
		state = q.frames.state
	case q.frames.state != engine.StateError && q.frames.receive != 0:
		state = engine.StateSendError
	}
	path := &attr.Path
	dest := abi.QPDest{
		PortNum: uint8(path.Port), StaticRate: path.Rate, DLID: path.LID, SrcPathBits: path.SourceBits,
		DGID: path.GID, SGIDIndex: uint8(path.GIDIndex), TrafficClass: path.TrafficClass, HopLimit: path.HopLimit, FlowLabel: path.FlowLabel,
	}
	if path.GRH {
		dest.IsGlobal = 1
	}
	if !n.port.Ethernet { // The kernel does not report RoCE's priority.
		dest.SL = path.SL
	}
	ioctl.Output(c, coreOut, abi.QueryQPResp{
		QPState: states[state], CurQPState: states[state], Dest: dest, PortNum: dest.PortNum, PkeyIndex: uint16(path.PKeyIndex),
		QPAccessFlags: encodeAccess(attr.Access), Qkey: attr.QKey, DestQPNum: attr.RemoteQP, PathMTU: mtuCode(attr.MTU),
		SQPSN: attr.SendPSN, RQPSN: attr.ReceivePSN, MaxRdAtomic: 1 << attr.LogSendReads, MaxDestRdAtomic: 1 << attr.LogReceiveReads,
		Timeout: path.AckTimeout, RetryCnt: uint8(attr.Retries), RNRRetry: uint8(attr.RNRRetries), MinRNRTimer: attr.RNRTimer,
	})
	return err
}

func (n *node) attachMulticast(c ioctl.Call) error {
	r := ioctl.Input[abi.AttachMcast](c, coreIn)
	return n.engine.Join(n.qps[kernel.Handle(r.QPHandle)].number, r.GID)
}

func (n *node) detachMulticast(c ioctl.Call) error {
	r := ioctl.Input[abi.AttachMcast](c, coreIn)
	return n.engine.Leave(n.qps[kernel.Handle(r.QPHandle)].number, r.GID)
}

func (n *node) createAH(c ioctl.Call) error {
	mac, err := n.resolve(ioctl.Input[abi.CreateAH](c, coreIn).Attr.GRH.DGID)
	if err != nil {
		return err
	}
	ioctl.Output(c, coreOut, abi.CreateAHResp{AHHandle: uint32(n.add(nil))})
	ioctl.Output(c, driverOut, abi.Mlx5CreateAHResp{Dmac: mac})
	return nil
}
