package firmware

import (
	"errors"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/ifc"
)

// The registers of ACCESS_REG: MLX5_REG_* in include/linux/mlx5/driver.h.
const (
	registerMTU         = 0x5003 // PMTU
	registerSpeed       = 0x5004 // PTYS
	registerStatus      = 0x5006 // PAOS
	registerPause       = 0x5007 // PFCC
	registerCounters    = 0x5008 // PPCNT
	registerLanes       = 0x500f // PVLC
	registerDescription = 0x6001
	registerEndianness  = 0x7004
)

var (
	registerID   = ifc.Bits(0x50, 16)
	registerData = ifc.Tail(0x80)

	mtuMax         = ifc.Bits(0x20, 16)
	mtuAdmin       = ifc.Bits(0x40, 16)
	mtuOperational = ifc.Bits(0x60, 16)

	speedEthernetCapability  = ifc.Bits(0x60, 32)
	speedEthernetAdmin       = ifc.Bits(0xc0, 32)
	speedEthernetOperational = ifc.Bits(0x120, 32)
	speedInfiniBandWidth     = ifc.Bits(0x140, 16)
	speedInfiniBandRate      = ifc.Bits(0x150, 16)

	statusAdmin       = ifc.Bits(0x14, 4)
	statusOperational = ifc.Bits(0x1c, 4)

	lanesCapability = ifc.Bits(0x3c, 4)
)

const (
	ethernet100G = 1 << 20 // MLX5E_100GBASE_CR4
	width4X      = 1 << 2
	rateEDR      = 1 << 5
	statusUp     = 1
	statusDown   = 2
	eightLanes   = 4
)

func (f *Firmware) accessRegister(r request) error {
	const largestRegister = 0x100
	write := !inModifier.Bool(r.in)
	data := make([]byte, largestRegister)
	copy(data, registerData.Bytes(r.in))

	switch registerID.Get(r.in) {
	case registerMTU:
		if err := f.accessMTU(data, write); err != nil {
			return err
		}
	case registerSpeed:
		speedEthernetCapability.Set(data, ethernet100G)
		speedEthernetAdmin.Set(data, ethernet100G)
		speedEthernetOperational.Set(data, ethernet100G)
		speedInfiniBandWidth.Set(data, width4X)
		speedInfiniBandRate.Set(data, rateEDR)
	case registerStatus:
		statusAdmin.Set(data, statusUp)
		statusOperational.Set(data, statusDown)
		if f.device.LinkUp(1) {
			statusOperational.Set(data, statusUp)
		}
	case registerLanes:
		lanesCapability.Set(data, eightLanes)
	case registerDescription:
		if write {
			copy(f.description[:], data)
		}
		copy(data, f.description[:])
	case registerPause, registerCounters, registerEndianness:
	default:
		return engine.ErrParameter
	}
	copy(registerData.Bytes(r.out), data)
	return nil
}

// accessMTU counts payloads on InfiniBand, and whole frames on Ethernet.
func (f *Firmware) accessMTU(data []byte, write bool) error {
	limit, current := uint64(maxMTU), uint64(maxMTU)
	if !f.config.InfiniBand {
		if write {
			f.frameSize = min(mtuAdmin.Get(data), engine.MaxFrame)
		}
		limit, current = engine.MaxFrame, f.frameSize
		if err := errors.Join(f.device.SetMTU(1, payloadOf(current)), f.device.SetFrameSize(1, int(current))); err != nil {
			return err
		}
	}
	mtuMax.Set(data, limit)
	mtuAdmin.Set(data, current)
	mtuOperational.Set(data, current)
	return nil
}
