package mlx5

import (
	"encoding/binary"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
)

// A frame's control segment is followed by struct mlx5_wqe_eth_seg. Its last two bytes and
// the next segment have room for the frame's header.
const (
	checksumsAt, headerSizeAt, headerAt = 4, 12, 14
	bothChecksums                       = 1<<6 | 1<<7
)

// encodeFrame writes all of an entry but its control segment, and returns its number of segments.
func (r *sendRing) encodeFrame(wr *driver.SendWR) uint32 {
	if wr.Op == driver.OpNop {
		return 1
	}
	*r.at(1) = segment{}
	// These lie in the entry's first block, so they cannot wrap.
	ethernet := abi.Bytes(&r.blocks[r.position&uint32(len(r.blocks)-1)])[segmentSize:]
	if wr.Flags&driver.Checksum != 0 {
		ethernet[checksumsAt] = bothChecksums
	}
	if r.headers == nil {
		return r.encodeData(2, wr, 0)
	}
	binary.BigEndian.PutUint16(ethernet[headerSizeAt:], driver.FrameHeader)
	room := ethernet[headerAt:][:driver.FrameHeader]
	room = room[copy(room, wr.Inline):]
	for i, slice := 0, &wr.Local; len(room) != 0; i, slice = i+1, &wr.SGL[i] {
		if slice.Len != 0 {
			room = room[copy(room, r.headers.memory(uint32(slice.Len), slice.Region.LKey, slice.Addr)):]
		}
		if i == len(wr.SGL) {
			break
		}
	}
	return r.encodeData(3, wr, driver.FrameHeader)
}
