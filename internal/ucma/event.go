package ucma

import (
	"slices"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
)

func decodeEvent(space cmid.PortSpace, r *abi.RDMAUCMEventResp) cmid.Event {
	e := cmid.Event{Type: cmid.EventType(r.Event), Status: int32(r.Status)}
	if space == cmid.Datagram {
		p := abi.View[abi.RDMAUCMUDParam](r.Param[:])
		e.PrivateData = slices.Clone(p.PrivateData[:p.PrivateDataLen])
		e.QP, e.QKey, e.Path = p.QPNum, p.Qkey, p.AHAttr
		return e
	}
	p := abi.View[abi.RDMAUCMConnParam](r.Param[:])
	e.Params = cmid.Params{
		PrivateData: slices.Clone(p.PrivateData[:p.PrivateDataLen]), QP: p.QPNum, SRQ: p.SRQ != 0,
		ReadDepth: p.InitiatorDepth, ResponderDepth: p.ResponderResources, Retries: p.RetryCount, RNRRetries: p.RNRRetryCount,
		ECEVendor: r.ECE.VendorID, ECEOptions: r.ECE.AttrMod,
	}
	return e
}

func encodeParams(p cmid.Params) (abi.RDMAUCMConnParam, abi.RDMAUCMECE) {
	encoded := abi.RDMAUCMConnParam{
		Valid: 1, FlowControl: 1, QPNum: p.QP, InitiatorDepth: p.ReadDepth, ResponderResources: p.ResponderDepth,
		RetryCount: p.Retries, RNRRetryCount: p.RNRRetries,
	}
	encoded.PrivateDataLen = uint8(copy(encoded.PrivateData[:], p.PrivateData))
	if p.SRQ {
		encoded.SRQ = 1
	}
	return encoded, abi.RDMAUCMECE{VendorID: p.ECEVendor, AttrMod: p.ECEOptions}
}
