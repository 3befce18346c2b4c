package kernel

import (
	"io"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/sys"
)

// Channel is a completion channel: a file of [abi.CompEventDesc] records.
type Channel struct {
	io.ReadCloser
	fd sys.FD
}

// Receive passes each event to handle, and returns the error that ends the file.
func (c *Channel) Receive(handle func(*abi.CompEventDesc)) error {
	if file, ok := c.ReadCloser.(syscall.Conn); ok {
		return sys.ReadRecords(file, handle)
	}
	for event := new(abi.CompEventDesc); ; handle(event) {
		if _, err := c.Read(abi.Bytes(event)); err != nil {
			return err
		}
	}
}

// CreateChannel creates a completion channel.
func (c *Context) CreateChannel() (*Channel, error) {
	var response abi.CreateCompChannelResp
	if err := c.write(abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL,
		abi.Bytes(&abi.CreateCompChannel{}), abi.Bytes(&response), DriverData{}); err != nil {
		return nil, err
	}
	fd := sys.FD(response.FD)
	file, err := c.Events(fd, "uverbs completions")
	if err != nil {
		return nil, err
	}
	return &Channel{file, fd}, nil
}

// CQRequest describes a completion queue.
type CQRequest struct {
	Token                Token
	Depth, Vector, Flags uint32
	Channel              *Channel
}

// CreateCQ creates a completion queue, and returns its actual depth.
func (c *Context) CreateCQ(request CQRequest, data DriverData) (cq Handle, depth uint32, err error) {
	err = c.Call(method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE), data.appendTo([]ioctl.Attr{
		ioctl.New(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, &cq),
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_CQE, request.Depth),
		ioctl.Uint64(abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE, uint64(request.Token)),
		ioctl.File(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, request.Channel.fd),
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, request.Vector),
		ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_FLAGS, request.Flags),
		ioctl.Out(abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, abi.Bytes(&depth)),
	})...)
	return cq, depth, err
}

// ResizeCQ resizes a completion queue, and returns its actual depth.
func (c *Context) ResizeCQ(cq Handle, depth uint32, data DriverData) (uint32, error) {
	var response abi.ResizeCQResp
	err := c.write(abi.IB_USER_VERBS_CMD_RESIZE_CQ,
		abi.Bytes(&abi.ResizeCQ{CQHandle: uint32(cq), CQE: depth}), abi.Bytes(&response), data)
	return response.CQE, err
}

// ModerateCQ holds a CQ's events back for so many completions or microseconds.
func (c *Context) ModerateCQ(cq Handle, count, period uint16) error {
	const attrModeration = 1 << 0 // IB_CQ_MODERATE
	request := abi.ExModifyCQ{CQHandle: uint32(cq), AttrMask: attrModeration, Attr: abi.CQModeration{CQCount: count, CQPeriod: period}}
	return c.write(abi.IB_USER_VERBS_CMD_FLAG_EXTENDED|abi.IB_USER_VERBS_EX_CMD_MODIFY_CQ, abi.Bytes(&request), nil, DriverData{})
}

// PrepareArm encodes a request for an event at the CQ's next completion.
func (c *Context) PrepareArm(cq Handle, solicitedOnly bool) (Hint, error) {
	request := abi.ReqNotifyCQ{CQHandle: uint32(cq)}
	if solicitedOnly {
		request.SolicitedOnly = 1
	}
	return c.prepareHint(abi.IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, abi.Bytes(&request), nil)
}

// DestroyCQ destroys a completion queue.
func (c *Context) DestroyCQ(cq Handle) error {
	return c.Destroy(method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY),
		ioctl.Object(abi.UVERBS_ATTR_DESTROY_CQ_HANDLE, cq),
		ioctl.Out(abi.UVERBS_ATTR_DESTROY_CQ_RESP, abi.Bytes(&abi.DestroyCQResp{})))
}
