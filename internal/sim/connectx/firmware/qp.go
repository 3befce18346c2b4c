package firmware

import (
	"math/bits"
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

var (
	qpOptional = ifc.Bits(0x80, 32)
	qpContext  = ifc.Tail(0xc0)
	groupGID   = ifc.Bits(0x80, 128)
)

const (
	// kernelIndex is the user index of the kernel's QPs (MLX5_IB_DEFAULT_UIDX).
	kernelIndex = 0xffffff

	ownRQ    = 0
	sharedRQ = 1

	realTimeFormat = 2
	mtuUnit        = 128 // the context holds log2 of the MTU in these
	strideUnit     = 16
)

// scatterSizes decodes MLX5_RES_SCAT_DATA* and MLX5_REQ_SCAT_DATA* of mlx5_ib.h.
var scatterSizes = map[uint64]int{0x01: 32, 0x02: 64, 0x11: 32, 0x22: 64}

func (f *Firmware) createQP(r request) error {
	context := qpContext.Bytes(r.in)
	config := engine.QPConfig{
		Transport:      engine.Transport(ifc.QPTransport.Get(context)),
		Buffer:         pages(r.in, ifc.QPLogPageSize.Int(context), ifc.QPPageOffset.Get(context)),
		Record:         ifc.QPRecord.Get(context),
		UAR:            ifc.QPUAR.Uint32(context),
		UserIndex:      ifc.QPUserIndex.Uint32(context),
		XRCD:           ifc.QPXRCD.Uint32(context),
		SendCQ:         ifc.QPSendCQ.Uint32(context),
		ReceiveCQ:      ifc.QPReceiveCQ.Uint32(context),
		ScatterSend:    scatterSizes[ifc.QPScatterSend.Get(context)],
		ScatterReceive: scatterSizes[ifc.QPScatterReceive.Get(context)],
		RealTime:       ifc.QPTimestampFormat.Get(context) == realTimeFormat,
		BlockLoopback:  ifc.QPBlockLoopback.Bool(context),
		Kernel:         kernelQP(context),
	}
	if ifc.QPSignature.Bool(context) {
		return engine.ErrParameter
	}
	if !ifc.QPNoSQ.Bool(context) {
		config.SendBlocks = 1 << ifc.QPLogSQSize.Get(context)
	}
	switch ifc.QPRQType.Get(context) {
	case ownRQ:
		config.RQ = engine.ReceiveRing{LogSize: ifc.QPLogRQSize.Int(context), Stride: strideUnit << ifc.QPLogRQStride.Get(context)}
	case sharedRQ:
		// A QP that has no receives names a placeholder of the kernel's.
		if config.Transport != engine.XRC && config.Transport != engine.DCI {
			config.SRQ = ifc.QPSRQ.Uint32(context)
		}
	}
	number, err := f.device.CreateQP(config)
	if err != nil {
		return err
	}
	f.qpContexts[number] = slices.Clone(context[:ifc.QP.Size])
	f.recordQP(r, number, ifc.QP)
	f.offerECE(r, number)
	return r.created(number, nil)
}

func kernelQP(context []byte) bool { return ifc.QPUserIndex.Get(context) == kernelIndex }

// recordQP takes a nil layout for a command without a context.
func (f *Firmware) recordQP(r request, number uint32, layout *ifc.Layout) {
	switch created := f.qpContexts[number]; {
	case created == nil || kernelQP(created):
	case layout == nil:
		f.record(r, nil, nil, objectField("qpn", number))
	default:
		first := []record.Field{objectField("qpn", number), {Name: "opt_param_mask", Value: qpOptional.Get(r.in)}}
		f.record(r, layout, qpContext.Bytes(r.in), append(first, eceFields(r)...)...)
	}
}

func (f *Firmware) destroyQP(r request) error {
	delete(f.qpContexts, r.object())
	delete(f.ece, r.object())
	return f.device.DestroyQP(r.object())
}

func modifies(name string, t engine.Transition) command {
	return command{name, withContext, short, func(f *Firmware, r request) error {
		f.recordQP(r, r.object(), ifc.QP)
		err := f.device.ModifyQP(r.object(), t, engine.Optional(qpOptional.Get(r.in)), f.decodeAttr(qpContext.Bytes(r.in)))
		if err == nil {
			f.negotiateECE(r)
		}
		return err
	}}
}

func stops(name string, t engine.Transition) command {
	return command{name, short, short, func(f *Firmware, r request) error {
		f.recordQP(r, r.object(), nil)
		return f.device.ModifyQP(r.object(), t, 0, engine.QPAttr{})
	}}
}

var remoteRights = map[engine.Access]ifc.Field{
	engine.RemoteRead:   ifc.QPRemoteRead,
	engine.RemoteWrite:  ifc.QPRemoteWrite,
	engine.RemoteAtomic: ifc.QPRemoteAtomic,
}

func (f *Firmware) decodeAttr(c []byte) engine.QPAttr {
	a := engine.QPAttr{
		PD:              ifc.QPPD.Uint32(c),
		Path:            f.decodePath(ifc.QPPath.Bytes(c)),
		AltPath:         f.decodePath(ifc.QPAltPath.Bytes(c)),
		Migration:       uint8(ifc.QPMigration.Get(c)),
		QKey:            ifc.QPQKey.Uint32(c),
		RemoteQP:        ifc.QPRemoteQP.Uint32(c),
		MTU:             mtuUnit << ifc.QPMTU.Get(c),
		LogMaxMessage:   ifc.QPLogMaxMessage.Int(c),
		SendPSN:         ifc.QPSendPSN.Uint32(c),
		ReceivePSN:      ifc.QPReceivePSN.Uint32(c),
		LogSendReads:    ifc.QPLogSendReads.Int(c),
		LogReceiveReads: ifc.QPLogReceiveReads.Int(c),
		Retries:         ifc.QPRetries.Int(c),
		RNRRetries:      ifc.QPRNRRetries.Int(c),
		RNRTimer:        uint8(ifc.QPRNRTimer.Get(c)),
	}
	for right, field := range remoteRights {
		a.Access = a.Access.With(right, field.Bool(c))
	}
	return a
}

func (f *Firmware) encodeAttr(c []byte, a engine.QPAttr) {
	f.encodePath(ifc.QPPath.Bytes(c), a.Path)
	f.encodePath(ifc.QPAltPath.Bytes(c), a.AltPath)
	ifc.QPMigration.Set(c, uint64(a.Migration))
	ifc.QPQKey.Set(c, uint64(a.QKey))
	ifc.QPRemoteQP.Set(c, uint64(a.RemoteQP))
	ifc.QPMTU.Set(c, uint64(bits.Len(uint(a.MTU/minMTU))))
	ifc.QPLogMaxMessage.Set(c, uint64(a.LogMaxMessage))
	ifc.QPSendPSN.Set(c, uint64(a.SendPSN))
	ifc.QPReceivePSN.Set(c, uint64(a.ReceivePSN))
	ifc.QPLogSendReads.Set(c, uint64(a.LogSendReads))
	ifc.QPLogReceiveReads.Set(c, uint64(a.LogReceiveReads))
	ifc.QPRetries.Set(c, uint64(a.Retries))
	ifc.QPRNRRetries.Set(c, uint64(a.RNRRetries))
	ifc.QPRNRTimer.Set(c, uint64(a.RNRTimer))
	for right, field := range remoteRights {
		field.SetBool(c, a.Access&right != 0)
	}
}

// serviceLevel is the field that holds it, which depends on the link.
func (f *Firmware) serviceLevel() ifc.Field {
	if f.config.InfiniBand {
		return ifc.PathSL
	}
	return ifc.PathPriority
}

func (f *Firmware) decodePath(c []byte) engine.Path {
	return engine.Path{
		Port:         ifc.PathPort.Int(c),
		PKeyIndex:    ifc.PathPKeyIndex.Int(c),
		AckTimeout:   uint8(ifc.PathAckTimeout.Get(c)),
		Rate:         uint8(ifc.PathRate.Get(c)),
		SL:           uint8(f.serviceLevel().Get(c)),
		LID:          uint16(ifc.PathLID.Get(c)),
		SourceBits:   uint8(ifc.PathSourceBits.Get(c)),
		GRH:          ifc.PathGRH.Bool(c),
		MAC:          [6]byte(ifc.PathMAC.Bytes(c)),
		GID:          [16]byte(ifc.PathGID.Bytes(c)),
		GIDIndex:     ifc.PathGIDIndex.Int(c),
		TrafficClass: uint8(ifc.PathClass.Get(c)),
		HopLimit:     uint8(ifc.PathHopLimit.Get(c)),
		FlowLabel:    ifc.PathFlowLabel.Uint32(c),
	}
}

func (f *Firmware) encodePath(c []byte, p engine.Path) {
	ifc.PathPort.Set(c, uint64(p.Port))
	ifc.PathPKeyIndex.Set(c, uint64(p.PKeyIndex))
	ifc.PathAckTimeout.Set(c, uint64(p.AckTimeout))
	ifc.PathRate.Set(c, uint64(p.Rate))
	f.serviceLevel().Set(c, uint64(p.SL))
	ifc.PathLID.Set(c, uint64(p.LID))
	ifc.PathSourceBits.Set(c, uint64(p.SourceBits))
	ifc.PathGRH.SetBool(c, p.GRH)
	copy(ifc.PathMAC.Bytes(c), p.MAC[:])
	copy(ifc.PathGID.Bytes(c), p.GID[:])
	ifc.PathGIDIndex.Set(c, uint64(p.GIDIndex))
	ifc.PathClass.Set(c, uint64(p.TrafficClass))
	ifc.PathHopLimit.Set(c, uint64(p.HopLimit))
	ifc.PathFlowLabel.Set(c, uint64(p.FlowLabel))
}

func (f *Firmware) queryQP(r request) error {
	state, attr, err := f.device.QueryQP(r.object())
	if err != nil {
		return err
	}
	context := qpContext.Bytes(r.out)
	copy(context, f.qpContexts[r.object()])
	ifc.QPState.Set(context, uint64(state))
	f.encodeAttr(context, attr)
	return nil
}

func (f *Firmware) join(r request) error {
	return f.device.Join(r.object(), [16]byte(groupGID.Bytes(r.in)))
}

func (f *Firmware) leave(r request) error {
	return f.device.Leave(r.object(), [16]byte(groupGID.Bytes(r.in)))
}
