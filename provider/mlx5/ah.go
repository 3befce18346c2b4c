package mlx5

import (
	"encoding/binary"
	"math/rand/v2"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/mmio"
)

// addressVector is the three segments that follow a datagram's control segment.
type addressVector struct {
	// The Q_Key or DC key and the destination QP, which each request supplies.
	_            [12]byte
	RateAndLevel uint8
	PathBits     uint8
	// LIDOrPort is the destination LID, or on RoCE v2 the UDP source port.
	LIDOrPort    uint16
	_            [4]byte
	MAC          [6]byte
	TrafficClass uint8
	HopLimit     uint8
	GIDAndFlow   uint32
	GID          [16]byte
}

const addressSegments = 3

func (*device) NewAH(config driver.AHConfig, create driver.Command) (address driver.Address, err error) {
	const globalBit, gidIndexShift, rateShift = 1 << 30, 20, 4
	attr, grh := &config.Attr, &config.Attr.GRH
	vector := addressVector{
		RateAndLevel: staticRate(attr.StaticRate) << rateShift,
		TrafficClass: grh.TrafficClass, HopLimit: grh.HopLimit, GID: grh.DGID,
		GIDAndFlow: uint32(grh.SGIDIndex)<<gidIndexShift | grh.FlowLabel,
	}
	if config.Ethernet {
		// Only RoCE needs the kernel, to find the MAC address.
		var response abi.Mlx5CreateAHResp
		if _, err := create(kernel.DriverData{Out: abi.Bytes(&response)}); err != nil {
			return address, err
		}
		vector.MAC = response.Dmac
		vector.RateAndLevel |= attr.SL << 1
		if config.RoCEv2 {
			vector.LIDOrPort = sourcePort(grh.FlowLabel)
		}
	} else {
		vector.RateAndLevel |= attr.SL
		vector.PathBits, vector.LIDOrPort = attr.SrcPathBits, attr.DLID
		if attr.IsGlobal != 0 {
			vector.GIDAndFlow |= globalBit
		}
	}
	_, err = binary.Encode(abi.Bytes(&address), binary.BigEndian, &vector)
	return address, err
}

// sourcePort folds a flow label into the dynamic range of UDP ports. Without a
// label, a random port spreads flows over the network's paths.
func sourcePort(flowLabel uint32) uint16 {
	const portBits, firstPort = 14, 0xc000
	if flowLabel == 0 {
		flowLabel = rand.Uint32()
	}
	return firstPort | uint16(flowLabel^flowLabel>>portBits)
}

// staticRate converts enum ib_rate to the adapter's four bits, which know the rates
// up to 120 Gb/s that InfiniBand began with. A later one is rounded up to those,
// or else to zero, the port's rate.
func staticRate(rate uint8) uint8 {
	const first, last, shift = 2, 10, 5
	if rate >= first && rate <= last {
		return rate + shift
	}
	return laterRates[rate]
}

// laterRates are 14, 56, 112, 25, 100, 28 and 50 Gb/s.
var laterRates = map[uint8]uint8{11: 11, 12: 13, 13: 15, 15: 9, 16: 15, 19: 9, 20: 13}

// setDestination writes the address vector into a request's first block.
func (r *sendRing) setDestination(block *mmio.Block, to *driver.Destination) {
	const extendedBit = 1 << 31
	key, address := to.DCKey, to.AH
	if !r.dynamic {
		key = uint64(to.QKey) << 32
	}
	block[2], block[3] = be64(key), address[1]|be64(uint64(extendedBit|to.QP)<<32)
	// Any longer copy would be a call, since the two might overlap.
	*(*segment)(block[4:]) = segment(address[2:])
	*(*segment)(block[6:]) = segment(address[4:])
}
