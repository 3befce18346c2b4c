package firmware

import (
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// The bits of a transport are send, receive, write, read, atomic, and receive from an SRQ.
var onDemandPaging = []capability{
	{"rc_odp_caps", 0x80, 6, 0b111111},
	{"ud_odp_caps", 0xc0, 6, 0b100000},
	{"xrc_odp_caps", 0xe0, 6, 0b101111},
	{"dc_odp_caps", 0x100, 6, 0b101111},
}

// struct mlx5_eqe_page_fault, in its forms for a WQE and for RDMA.
var (
	faultIndex = ifc.Octets(38, 2)
	faultToken = ifc.Octets(44, 4)
	faultQueue = ifc.Octets(57, 3)

	faultKey         = ifc.Octets(36, 4)
	faultLength      = ifc.Octets(44, 4)
	faultAddress     = ifc.Octets(48, 8)
	faultRemoteToken = ifc.Octets(57, 3)

	faultType = ifc.Octets(56, 1)
)

func encodePageFault(entry []byte, f engine.PageFault) {
	faultType.Set(entry, uint64(f.Type))
	eqeSubtype.SetBool(entry, f.Remote())
	if f.Remote() {
		faultKey.Set(entry, uint64(f.Key))
		faultLength.Set(entry, f.Length)
		faultAddress.Set(entry, f.Address)
		faultRemoteToken.Set(entry, uint64(f.Token))
		return
	}
	faultIndex.Set(entry, uint64(f.Index))
	faultToken.Set(entry, uint64(f.Token))
	faultQueue.Set(entry, uint64(f.Queue))
}

var (
	resumeError = ifc.Bits(0x40, 1)
	resumeToken = ifc.Bits(0x68, 24)
	nullKey     = ifc.Bits(0x80, 32)
)

func (f *Firmware) resumePageFault(r request) error {
	f.device.ResumePageFault(resumeToken.Uint32(r.in), !resumeError.Bool(r.in))
	return nil
}

func (*Firmware) querySpecialKeys(r request) error {
	nullKey.Set(r.out, engine.NullKey)
	return nil
}

// queryMKey tells the kernel what lies beneath an indirect key that has met a page fault.
func (f *Firmware) queryMKey(r request) error {
	m, err := f.device.QueryMKey(r.object() << variantBits)
	context := mkeyContext.Bytes(r.out)
	ifc.MKeyFree.SetBool(context, m.Free)
	ifc.MKeyPD.Set(context, uint64(m.PD))
	ifc.MKeyStart.Set(context, m.Start)
	ifc.MKeyLength.Set(context, m.Length)
	copy(inPages.Bytes(r.out), m.Translation)
	return err
}
