package kernel

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
)

// SRQRequest describes a shared receive queue. Domain and CQ are for XRC.
type SRQRequest struct {
	Token          Token
	PD, Domain, CQ Handle
	Depth, SGEs    uint32
	XRC            bool
}

// SRQReply describes a new shared receive queue. Only one for XRC has a number.
type SRQReply struct {
	Handle              Handle
	Depth, SGEs, Number uint32
}

// CreateSRQ creates a shared receive queue.
func (c *Context) CreateSRQ(request SRQRequest, data DriverData) (reply SRQReply, err error) {
	kind := uint64(abi.IB_UVERBS_SRQT_BASIC)
	if request.XRC {
		kind = abi.IB_UVERBS_SRQT_XRC
	}
	err = c.Call(method(abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_CREATE), data.appendTo([]ioctl.Attr{
		ioctl.New(abi.UVERBS_ATTR_CREATE_SRQ_HANDLE, &reply.Handle),
		ioctl.Object(abi.UVERBS_ATTR_CREATE_SRQ_PD_HANDLE, request.PD),
		ioctl.Uint64(abi.UVERBS_ATTR_CREATE_SRQ_TYPE, kind),
		ioctl.If(request.XRC, ioctl.Object(abi.UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE, request.Domain)),
		ioctl.If(request.XRC, ioctl.Object(abi.UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE, request.CQ)),
		ioctl.Uint64(abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE, uint64(request.Token)),
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR, request.Depth),
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE, request.SGEs),
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_SRQ_LIMIT, 0),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, abi.Bytes(&reply.Depth)),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, abi.Bytes(&reply.SGEs)),
		ioctl.If(request.XRC, ioctl.Out(abi.UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM, abi.Bytes(&reply.Number))),
	})...)
	return reply, err
}

// SetSRQLimit arms the limit event.
func (c *Context) SetSRQLimit(srq Handle, limit uint32, data DriverData) error {
	const attrLimit = 1 << 1 // IB_SRQ_LIMIT
	request := abi.ModifySRQ{SRQHandle: uint32(srq), AttrMask: attrLimit, SRQLimit: limit}
	return c.write(abi.IB_USER_VERBS_CMD_MODIFY_SRQ, abi.Bytes(&request), nil, data)
}

// QuerySRQ returns a shared receive queue's attributes.
func (c *Context) QuerySRQ(srq Handle) (response abi.QuerySRQResp, err error) {
	err = c.write(abi.IB_USER_VERBS_CMD_QUERY_SRQ,
		abi.Bytes(&abi.QuerySRQ{SRQHandle: uint32(srq)}), abi.Bytes(&response), DriverData{})
	return response, err
}

// DestroySRQ destroys a shared receive queue.
func (c *Context) DestroySRQ(srq Handle) error {
	return c.Destroy(method(abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_DESTROY),
		ioctl.Object(abi.UVERBS_ATTR_DESTROY_SRQ_HANDLE, srq),
		ioctl.Out(abi.UVERBS_ATTR_DESTROY_SRQ_RESP, abi.Bytes(&abi.DestroySRQResp{})))
}
