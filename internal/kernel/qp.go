package kernel

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
)

// QPRequest describes a queue pair. One in an XRC domain has no other objects.
type QPRequest struct {
	Token              Token
	Type               uint8
	PD, SendCQ, RecvCQ Handle
	SRQ, Domain        Handle
	HasSRQ, HasDomain  bool
	Cap                abi.QPCap
}

// CreateQP creates a queue pair, and returns its number and its actual sizes.
func (c *Context) CreateQP(request QPRequest, data DriverData) (qp Handle, number uint32, granted abi.QPCap, err error) {
	err = c.Call(method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE), data.appendTo([]ioctl.Attr{
		ioctl.New(abi.UVERBS_ATTR_CREATE_QP_HANDLE, &qp),
		ioctl.If(request.HasDomain, ioctl.Object(abi.UVERBS_ATTR_CREATE_QP_XRCD_HANDLE, request.Domain)),
		ioctl.If(!request.HasDomain, ioctl.Object(abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE, request.PD)),
		ioctl.If(!request.HasDomain, ioctl.Object(abi.UVERBS_ATTR_CREATE_QP_SEND_CQ_HANDLE, request.SendCQ)),
		ioctl.If(!request.HasDomain, ioctl.Object(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE, request.RecvCQ)),
		ioctl.If(request.HasSRQ, ioctl.Object(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE, request.SRQ)),
		ioctl.Uint64(abi.UVERBS_ATTR_CREATE_QP_USER_HANDLE, uint64(request.Token)),
		ioctl.In(abi.UVERBS_ATTR_CREATE_QP_CAP, abi.Bytes(&request.Cap)),
		ioctl.Uint64(abi.UVERBS_ATTR_CREATE_QP_TYPE, uint64(request.Type)),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_CAP, abi.Bytes(&granted)),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, abi.Bytes(&number)),
	})...)
	return qp, number, granted, err
}

// AttrMask says which fields of an [abi.ModifyQP] count.
type AttrMask uint32

// The bits of enum ib_qp_attr_mask, which the UAPI headers lack.
const (
	AttrState AttrMask = 1 << iota
	_                  // current state
	AttrNotifyDrained
	AttrAccess
	AttrPKeyIndex
	AttrPort
	AttrQKey
	AttrPath
	AttrMTU
	AttrAckTimeout
	AttrRetries
	AttrRNRRetries
	AttrRecvPSN
	AttrReadDepth
	_ // alternate path
	AttrRNRTimer
	AttrSendPSN
	AttrResponderDepth
	_ // path migration state
	_ // capacities
	AttrPeerQP
)

// StateError is IB_QPS_ERR, which the UAPI headers lack.
const StateError = 6

// ModifyQP changes the attributes that mask names.
func (c *Context) ModifyQP(qp Handle, mask AttrMask, request abi.ModifyQP, data DriverData) error {
	request.QPHandle, request.AttrMask = uint32(qp), uint32(mask)
	return c.write(abi.IB_USER_VERBS_CMD_MODIFY_QP, abi.Bytes(&request), nil, data)
}

// PrepareError encodes a move to the error state.
func (c *Context) PrepareError(qp Handle) (Prepared, error) {
	request := abi.ModifyQP{QPHandle: uint32(qp), AttrMask: uint32(AttrState), QPState: StateError}
	return c.prepare(abi.IB_USER_VERBS_CMD_MODIFY_QP, abi.Bytes(&request), nil)
}

// QueryQP returns a queue pair's state, and at least the attributes in mask.
func (c *Context) QueryQP(qp Handle, mask AttrMask) (response abi.QueryQPResp, err error) {
	request := abi.QueryQP{QPHandle: uint32(qp), AttrMask: uint32(AttrState | mask)}
	err = c.write(abi.IB_USER_VERBS_CMD_QUERY_QP, abi.Bytes(&request), abi.Bytes(&response), DriverData{})
	return response, err
}

// PrepareDoorbell encodes a POST_SEND with no requests, which tells a software
// device to look at its send ring. It suits a driver that does not sleep there.
func (c *Context) PrepareDoorbell(qp Handle) (Hint, error) {
	request := abi.PostSend{QPHandle: uint32(qp), WQESize: uint32(abi.Size[abi.SendWR]())}
	return c.prepareHint(abi.IB_USER_VERBS_CMD_POST_SEND, abi.Bytes(&request), abi.Bytes(&abi.PostSendResp{}))
}

// DestroyQP destroys a queue pair.
func (c *Context) DestroyQP(qp Handle) error {
	return c.Destroy(method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY),
		ioctl.Object(abi.UVERBS_ATTR_DESTROY_QP_HANDLE, qp),
		ioctl.Out(abi.UVERBS_ATTR_DESTROY_QP_RESP, abi.Bytes(&abi.DestroyQPResp{})))
}

// AttachMulticast has a queue pair receive what is sent to a group.
func (c *Context) AttachMulticast(request abi.AttachMcast) error {
	return c.write(abi.IB_USER_VERBS_CMD_ATTACH_MCAST, abi.Bytes(&request), nil, DriverData{})
}

// DetachMulticast undoes AttachMulticast.
func (c *Context) DetachMulticast(request abi.AttachMcast) error {
	return c.write(abi.IB_USER_VERBS_CMD_DETACH_MCAST, abi.Bytes(&request), nil, DriverData{})
}

// CreateAH creates an address handle. On RoCE it may sleep on neighbour discovery.
func (c *Context) CreateAH(pd Handle, attr abi.AHAttr, data DriverData) (Handle, error) {
	var response abi.CreateAHResp
	err := c.write(abi.IB_USER_VERBS_CMD_CREATE_AH,
		abi.Bytes(&abi.CreateAH{PDHandle: uint32(pd), Attr: attr}), abi.Bytes(&response), data)
	return Handle(response.AHHandle), err
}

// DestroyAH destroys an address handle.
func (c *Context) DestroyAH(ah Handle) error {
	return c.Destroy(method(abi.UVERBS_OBJECT_AH, abi.UVERBS_METHOD_AH_DESTROY),
		ioctl.Object(abi.UVERBS_ATTR_DESTROY_AH_HANDLE, ah))
}
