package firmware

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

var (
	xrcContext  = ifc.Tail(0x80)
	xrcArmLimit = ifc.Bits(0x70, 16)
)

func (f *Firmware) createXRCSRQ(r request) error {
	context := xrcContext.Bytes(r.in)
	if ifc.XRCSignature.Bool(context) || !ifc.XRCDomain.Bool(context) {
		return engine.ErrParameter
	}
	number, err := f.device.CreateSRQ(engine.SRQConfig{
		ReceiveRing: engine.ReceiveRing{LogSize: ifc.XRCLogSize.Int(context), Stride: strideUnit << ifc.XRCLogStride.Get(context)},
		Buffer:      pages(r.in, ifc.XRCLogPageSize.Int(context), ifc.XRCPageOffset.Get(context)),
		Record:      ifc.XRCRecord.Get(context),
		PD:          ifc.XRCPD.Uint32(context),
		Limit:       uint16(ifc.XRCLimit.Get(context)),
		XRCD:        ifc.XRCDomain.Uint32(context),
		CQ:          ifc.XRCCQ.Uint32(context),
		UserIndex:   ifc.XRCUserIndex.Uint32(context),
	})
	if err != nil {
		return err
	}
	f.srqContexts[number] = slices.Clone(context[:ifc.XRCSRQ.Size])
	f.record(r, ifc.XRCSRQ, context, objectField("xrc_srqn", number))
	return r.created(number, nil)
}

func (f *Firmware) armXRCSRQ(r request) error {
	limit := xrcArmLimit.Get(r.in)
	f.record(r, nil, nil, objectField("xrc_srqn", r.object()), record.Field{Name: "lwm", Value: limit})
	return f.device.ArmSRQ(r.object(), uint16(limit))
}

func (f *Firmware) queryXRCSRQ(r request) error {
	config, err := f.device.QuerySRQ(r.object())
	if err != nil {
		return err
	}
	context := xrcContext.Bytes(r.out)
	copy(context, f.srqContexts[r.object()])
	ifc.XRCLimit.Set(context, uint64(config.Limit))
	return nil
}
