package kernel

import (
	"os"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
)

// NoFile asks for an XRC domain that no other process can open.
const NoFile = ^uintptr(0)

// OpenDomain opens the XRC domain that goes with a file's inode, and creates it if there is none.
func (c *Context) OpenDomain(fd uintptr) (Handle, error) {
	var response abi.OpenXRCDResp
	err := c.write(abi.IB_USER_VERBS_CMD_OPEN_XRCD, abi.Bytes(&abi.OpenXRCD{FD: uint32(fd), Oflags: uint32(os.O_CREATE)}), abi.Bytes(&response), DriverData{})
	return Handle(response.XRCDHandle), err
}

// CloseDomain undoes OpenDomain.
func (c *Context) CloseDomain(domain Handle) error {
	return c.Destroy(method(abi.UVERBS_OBJECT_XRCD, abi.UVERBS_METHOD_XRCD_DESTROY),
		ioctl.Object(abi.UVERBS_ATTR_DESTROY_XRCD_HANDLE, domain))
}

// OpenQP opens a domain's receiving QP, which lasts until DestroyQP has been called for all its handles.
func (c *Context) OpenQP(token Token, domain Handle, number uint32) (Handle, error) {
	var response abi.CreateQPResp
	request := abi.OpenQP{UserHandle: uint64(token), PDHandle: uint32(domain), QPN: number, QPType: abi.IB_UVERBS_QPT_XRC_TGT}
	err := c.write(abi.IB_USER_VERBS_CMD_OPEN_QP, abi.Bytes(&request), abi.Bytes(&response), DriverData{})
	return Handle(response.QPHandle), err
}
