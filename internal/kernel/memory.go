package kernel

import (
	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
)

// AllocPD creates a protection domain.
func (c *Context) AllocPD(data DriverData) (Handle, error) {
	var response abi.AllocPDResp
	err := c.write(abi.IB_USER_VERBS_CMD_ALLOC_PD, abi.Bytes(&abi.AllocPD{}), abi.Bytes(&response), data)
	return Handle(response.PDHandle), err
}

// DestroyPD destroys a protection domain.
func (c *Context) DestroyPD(pd Handle) error {
	return c.Destroy(method(abi.UVERBS_OBJECT_PD, abi.UVERBS_METHOD_PD_DESTROY),
		ioctl.Object(abi.UVERBS_ATTR_DESTROY_PD_HANDLE, pd))
}

// RegisterMR pins and registers memory.
func (c *Context) RegisterMR(request abi.RegMR, data DriverData) (response abi.RegMRResp, err error) {
	err = c.write(abi.IB_USER_VERBS_CMD_REG_MR, abi.Bytes(&request), abi.Bytes(&response), data)
	return response, err
}

// Changes says which parts of a region are to be registered anew: enum ib_mr_rereg_flags.
type Changes uint32

// The parts.
const (
	ChangeMemory Changes = 1 << iota
	ChangePD
	ChangeAccess
)

// ReregisterMR makes a region into what request describes. It keeps its handle.
func (c *Context) ReregisterMR(mr Handle, changes Changes, request abi.RegMR, data DriverData) (abi.RegMRResp, error) {
	var response abi.ReregMRResp
	err := c.write(abi.IB_USER_VERBS_CMD_REREG_MR, abi.Bytes(&abi.ReregMR{
		MRHandle: uint32(mr), Flags: uint32(changes), Start: request.Start, Length: request.Length, HCAVA: request.HCAVA,
		PDHandle: request.PDHandle, AccessFlags: request.AccessFlags,
	}), abi.Bytes(&response), data)
	return abi.RegMRResp{MRHandle: uint32(mr), Lkey: response.Lkey, Rkey: response.Rkey}, err
}

// Prefetch returns once the device has the pages of a range.
func (c *Context) Prefetch(pd Handle, advice uint8, pages abi.SGE) error {
	return c.Call(method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_ADVISE_MR),
		ioctl.Object(abi.UVERBS_ATTR_ADVISE_MR_PD_HANDLE, pd),
		ioctl.Uint64(abi.UVERBS_ATTR_ADVISE_MR_ADVICE, uint64(advice)),
		ioctl.Uint32(abi.UVERBS_ATTR_ADVISE_MR_FLAGS, abi.IB_UVERBS_ADVISE_MR_FLAG_FLUSH),
		ioctl.In(abi.UVERBS_ATTR_ADVISE_MR_SGE_LIST, abi.Bytes(&pages)))
}

// ProbeDMABuf calls the command with nothing. A kernel that predates it gives
// EPROTONOSUPPORT, and a device without it EOPNOTSUPP.
func (c *Context) ProbeDMABuf() error {
	return c.Call(method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_REG_DMABUF_MR))
}

// RegisterDMABuf registers part of a dma-buf; request.Start is the offset.
func (c *Context) RegisterDMABuf(fd uintptr, request abi.RegMR, data DriverData) (response abi.RegMRResp, err error) {
	var handle Handle
	err = c.Call(method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_REG_DMABUF_MR), data.appendTo([]ioctl.Attr{
		ioctl.New(abi.UVERBS_ATTR_REG_DMABUF_MR_HANDLE, &handle),
		ioctl.Object(abi.UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE, Handle(request.PDHandle)),
		ioctl.Uint64(abi.UVERBS_ATTR_REG_DMABUF_MR_OFFSET, request.Start),
		ioctl.Uint64(abi.UVERBS_ATTR_REG_DMABUF_MR_LENGTH, request.Length),
		ioctl.Uint64(abi.UVERBS_ATTR_REG_DMABUF_MR_IOVA, request.HCAVA),
		ioctl.Uint32(abi.UVERBS_ATTR_REG_DMABUF_MR_FD, uint32(fd)),
		ioctl.Uint32(abi.UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS, request.AccessFlags),
		ioctl.Out(abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY, abi.Bytes(&response.Lkey)),
		ioctl.Out(abi.UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY, abi.Bytes(&response.Rkey)),
	})...)
	response.MRHandle = uint32(handle)
	return response, err
}

// DestroyMR deregisters a region.
func (c *Context) DestroyMR(mr Handle) error {
	return c.Destroy(method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY),
		ioctl.Object(abi.UVERBS_ATTR_DESTROY_MR_HANDLE, mr))
}

// AllocMW creates a memory window.
func (c *Context) AllocMW(request abi.AllocMW, data DriverData) (response abi.AllocMWResp, err error) {
	err = c.write(abi.IB_USER_VERBS_CMD_ALLOC_MW, abi.Bytes(&request), abi.Bytes(&response), data)
	return response, err
}

// DestroyMW destroys a memory window.
func (c *Context) DestroyMW(mw Handle) error {
	return c.Destroy(method(abi.UVERBS_OBJECT_MW, abi.UVERBS_METHOD_MW_DESTROY),
		ioctl.Object(abi.UVERBS_ATTR_DESTROY_MW_HANDLE, mw))
}
