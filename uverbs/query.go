package uverbs

import (
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/kernel"
)

// QPAttr is a queue pair's state and attributes as the device reports them. Those
// that its type or its state does not have are zero.
type QPAttr struct {
	_     struct{}
	State QPState
	// Draining says that a QP in StateSQD still has sends in progress.
	Draining bool

	Port, PKeyIndex int
	QKey            QKey
	// Access is what the QP lets its peer do; each region must allow it too.
	Access Access
	// Path has no ServiceLevel on RoCE, where the kernel does not report it.
	Path   Path
	MTU    MTU
	PeerQP QPN
	// RecvPSN and SendPSN are the sequence numbers expected and to be sent next.
	// Some devices go on reporting the first.
	RecvPSN, SendPSN PSN
	// ReadDepth is how many reads and atomics the QP has in flight, which must
	// not exceed the peer's ResponderDepth.
	ReadDepth, ResponderDepth int
	// AckTimeout is the wait for an acknowledgement before a packet is sent again,
	// up to Retries times. It is rounded up to 4.096 µs times a power of two, or
	// is [Forever]. Retries is at most 7, which rxe takes to mean for ever.
	AckTimeout time.Duration
	Retries    int
	// RNRTimer is how long the peer is told to wait when its message finds no
	// receive. It is rounded up to one of 32 steps from 10 µs to 655 ms.
	RNRTimer time.Duration
	// RNRRetries is how often the QP sends again when told so; 7 means for ever.
	RNRRetries int
}

// Query asks the device for the QP's state and attributes.
func (qp *QP) Query() (attr QPAttr, err error) {
	err = qp.control("query "+qp.res.name, func() error {
		reported, err := qp.query()
		if err == nil {
			attr = qp.decodeAttr(&reported)
		}
		return err
	})
	return attr, err
}

// query also takes note of a state that the QP has entered by itself.
func (qp *QP) query() (abi.QueryQPResp, error) {
	if qp.transport.Unstoppable && qp.state < StateRTR {
		return abi.QueryQPResp{}, nil // The device has yet to hear of it.
	}
	reported, err := qp.res.dev.kernel.QueryQP(qp.res.handle, qp.transport.Attrs()&^kernel.AttrNotifyDrained)
	// A managed QP's state is what the library has been told. Linux 6.1 may report any.
	if err == nil && !qp.transport.Managed {
		qp.state = decodeState(reported.QPState)
		qp.openGates()
		if qp.state == StateError {
			qp.foundInError()
		}
	}
	return reported, err
}

func (qp *QP) decodeAttr(r *abi.QueryQPResp) QPAttr {
	attr := QPAttr{State: qp.state}
	if attr.State == StateReset || qp.transport.Unstoppable && attr.State < StateRTR {
		return attr
	}
	has := func(a kernel.AttrMask, from QPState) bool { return attr.State >= from && qp.transport.Takes(a) }
	attr.Draining = attr.State == StateSQD && r.SQDraining != 0
	attr.Port, attr.PKeyIndex = int(qp.port.Load()), int(r.PkeyIndex)
	if qp.transport.Managed {
		attr.Access, attr.ReadDepth, attr.ResponderDepth = Access(r.QPAccessFlags).granted(), qp.depths.reads, qp.depths.serves
		return attr
	}
	if has(kernel.AttrQKey, StateInit) {
		attr.QKey = QKey(r.Qkey)
	}
	if has(kernel.AttrAccess, StateInit) {
		attr.Access = Access(r.QPAccessFlags).granted()
	}
	if has(kernel.AttrPath, StateRTR) {
		attr.Path, attr.MTU = qp.decodePath(&r.Dest), decodeMTU(r.PathMTU)
		attr.PeerQP, attr.RecvPSN = QPN(r.DestQPNum), PSN(r.RQPSN)
	}
	if has(kernel.AttrResponderDepth, StateRTR) {
		attr.ResponderDepth, attr.RNRTimer = int(r.MaxDestRdAtomic), decodeRNRTimer(r.MinRNRTimer)
	}
	if has(kernel.AttrSendPSN, StateRTS) {
		attr.SendPSN = PSN(r.SQPSN)
	}
	if has(kernel.AttrReadDepth, StateRTS) {
		attr.ReadDepth, attr.AckTimeout, attr.Retries = int(r.MaxRdAtomic), decodeAckTimeout(r.Timeout), int(r.RetryCnt)
	}
	if has(kernel.AttrRNRRetries, StateRTS) {
		attr.RNRRetries = int(r.RNRRetry)
	}
	return attr
}

func (qp *QP) decodePath(dest *abi.QPDest) Path {
	path := Path{Port: int(qp.port.Load()), ServiceLevel: dest.SL, StaticRate: Rate(dest.StaticRate)}
	// On RoCE, mlx5 keeps other things in these two.
	if qp.res.dev.ports[path.Port-1].LinkLayer == InfiniBand {
		path.LID, path.PathBits = LID(dest.DLID), dest.SrcPathBits
	}
	if dest.IsGlobal != 0 {
		path.Global, path.GID, path.Source = true, dest.DGID, qp.presented
		path.TrafficClass, path.FlowLabel, path.HopLimit = dest.TrafficClass, dest.FlowLabel, dest.HopLimit
	}
	return path
}
