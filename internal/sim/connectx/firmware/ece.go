package firmware

import (
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

// Enhanced connection establishment, in the commands that create and modify a QP.
var (
	inECE  = ifc.Bits(0xa0, 32)
	outECE = ifc.Bits(0x60, 32)
)

// ECEOffer is what an adapter with [Profile.ECE] offers: version 1 of the format,
// and four options that stand for nothing.
const ECEOffer = 1<<28 | 0b1111

// offerECE answers the creation of a QP, which takes part by naming a version.
func (f *Firmware) offerECE(r request, number uint32) {
	if f.config.ECE && inECE.Bool(r.in) {
		f.ece[number] = ECEOffer
		outECE.Set(r.out, ECEOffer)
	}
}

// negotiateECE keeps those of a QP's options that a transition proposes, if it has any.
func (f *Firmware) negotiateECE(r request) {
	if options, takesPart := f.ece[r.object()]; takesPart && inECE.Bool(r.in) {
		f.ece[r.object()] = options & inECE.Uint32(r.in)
	}
	outECE.Set(r.out, uint64(f.ece[r.object()]))
}

func eceFields(r request) []record.Field {
	if !inECE.Bool(r.in) {
		return nil
	}
	return []record.Field{{Name: "ece", Value: inECE.Get(r.in)}}
}
