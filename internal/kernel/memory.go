package kernel

import (
	"errors"
	"syscall"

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

// HasDMABuf reports whether the kernel knows the command, by calling it with nothing.
func (c *Context) HasDMABuf() bool {
	return !errors.Is(c.Call(method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_REG_DMABUF_MR)), syscall.EPROTONOSUPPORT)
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
