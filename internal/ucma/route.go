package ucma

import (
	"structs"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
)

// pathData is struct ib_path_rec_data, whose record is in InfiniBand's wire format.
type pathData struct {
	_      structs.HostLayout
	_      [2]uint32
	record [64]byte
}

// The record's MTU is an enum ib_mtu, in the low bits of one byte (core/sa_query.c).
const mtuOffset, mtuMask = 54, 0x3f

func (id *kernelID) Route() (cmid.Route, error) {
	type response struct {
		_       structs.HostLayout
		_       [2]uint32
		primary pathData
		// Linux 5.10 writes a path only if there is room beyond it.
		_ pathData
	}
	c := newCommand(abi.RDMA_USER_CM_CMD_QUERY, abi.Size[response](), func(response uint64) abi.RDMAUCMQuery {
		return abi.RDMAUCMQuery{Response: response, ID: id.handle, Option: abi.RDMA_USER_CM_QUERY_PATH}
	})
	err := id.do(c)
	primary := &abi.View[response](c.response).primary
	return cmid.Route{MTU: uint32(primary.record[mtuOffset] & mtuMask), Rest: abi.Bytes(primary)}, err
}

func (id *kernelID) SetRoute(route cmid.Route) error {
	var data pathData
	copy(abi.Bytes(&data), route.Rest)
	data.record[mtuOffset] = data.record[mtuOffset]&^mtuMask | byte(route.MTU)
	return id.setOption(abi.RDMA_OPTION_IB, abi.RDMA_OPTION_IB_PATH, abi.Bytes(&data))
}
