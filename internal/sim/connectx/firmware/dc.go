package firmware

import (
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

var dctContext = ifc.Bits(0x80, 0x200)

func (f *Firmware) createDCT(r request) error {
	c := dctContext.Bytes(r.in)
	number, err := f.device.CreateDCT(engine.DCTConfig{
		Attr: engine.QPAttr{
			PD:   ifc.DCTPD.Uint32(c),
			Path: engine.Path{Port: ifc.DCTPort.Int(c), PKeyIndex: ifc.DCTPKeyIndex.Int(c), GIDIndex: ifc.DCTGIDIndex.Int(c)},
			Access: engine.Access(0).With(engine.RemoteRead, ifc.DCTRemoteRead.Bool(c)).
				With(engine.RemoteWrite, ifc.DCTRemoteWrite.Bool(c)).With(engine.RemoteAtomic, ifc.DCTRemoteAtomic.Bool(c)),
			MTU:      mtuUnit << ifc.DCTMTU.Get(c),
			RNRTimer: uint8(ifc.DCTRNRTimer.Get(c)),
		},
		Key:            ifc.DCTKey.Get(c),
		SRQ:            ifc.DCTSRQ.Uint32(c),
		CQ:             ifc.DCTCQ.Uint32(c),
		UserIndex:      ifc.DCTUserIndex.Uint32(c),
		ScatterReceive: scatterSizes[ifc.DCTScatterReceive.Get(c)],
	})
	if err != nil {
		return err
	}
	f.dctContexts[number] = slices.Clone(c)
	f.record(r, ifc.DCT, c, objectField("dctn", number))
	return r.created(number, nil)
}

func (f *Firmware) queryDCT(r request) error {
	if copy(dctContext.Bytes(r.out), f.dctContexts[r.object()]) == 0 {
		return engine.ErrNoObject
	}
	return nil
}

func (f *Firmware) destroyDCT(r request) error {
	err := f.device.DestroyQP(r.object())
	if err == nil {
		delete(f.dctContexts, r.object())
	}
	return err
}
