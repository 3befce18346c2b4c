// Package kernel has one function for each uverbs command that the library
// uses. They go through the ioctl, because the older write() interface refuses
// every thread but the opener's once a process has changed credentials. Only a
// [Hint] tries write() first.
package kernel

import (
	"io"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/sys"
)

// Handle is the kernel's name for an object.
type Handle = ioctl.Handle

// Token is our name for an object, which the kernel repeats in its events.
type Token uint64

// DriverData is the part of a command that only a device's driver understands.
type DriverData struct {
	In, Out []byte
	// Attrs are for commands that have a method of their own.
	Attrs []ioctl.Attr
}

func (d DriverData) appendTo(attrs []ioctl.Attr) []ioctl.Attr {
	attrs = append(attrs, ioctl.In(abi.UVERBS_ATTR_UHW_IN, d.In), ioctl.Out(abi.UVERBS_ATTR_UHW_OUT, d.Out))
	return append(attrs, d.Attrs...)
}

// Context is an open uverbs device. Its methods may run concurrently with each
// other, but not with Close.
type Context struct {
	Node
	driver ioctl.Driver
	// writeRefused says that hints must use the ioctl.
	writeRefused atomic.Bool
}

// NewContext takes over a node that belongs to driver.
func NewContext(node Node, driver ioctl.Driver) *Context { return &Context{Node: node, driver: driver} }

// Call invokes a method.
func (c *Context) Call(method ioctl.Method, attrs ...ioctl.Attr) error {
	if err := sys.Injected("ioctl"); err != nil {
		return err
	}
	return c.call(method, attrs)
}

// Destroy invokes a method that destroys an object. Unlike Call, it is not
// subject to injected faults.
func (c *Context) Destroy(method ioctl.Method, attrs ...ioctl.Attr) error {
	return c.call(method, attrs)
}

func (c *Context) call(method ioctl.Method, attrs []ioctl.Attr) error {
	message, err := ioctl.Encode(c.driver, method, attrs...)
	if err != nil {
		return err
	}
	if err := c.Ioctl(message.Bytes()); err != nil {
		return err
	}
	message.Decode()
	return nil
}

func method(object, id uint16) ioctl.Method { return ioctl.Method{Object: object, ID: id} }

var invokeWrite = method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE)

func writeAttrs(command uint64, request, response []byte, data DriverData) []ioctl.Attr {
	return data.appendTo([]ioctl.Attr{
		ioctl.Uint64(abi.UVERBS_ATTR_WRITE_CMD, command),
		ioctl.In(abi.UVERBS_ATTR_CORE_IN, request),
		ioctl.Out(abi.UVERBS_ATTR_CORE_OUT, response),
	})
}

// write runs a command that has no method of its own.
func (c *Context) write(command uint64, request, response []byte, data DriverData) error {
	return c.Call(invokeWrite, writeAttrs(command, request, response, data)...)
}

// Start creates the kernel's state for this open device, and returns the number
// of completion vectors. It comes before any other command.
func (c *Context) Start(data DriverData) (vectors uint32, err error) {
	err = c.Call(method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT), data.appendTo([]ioctl.Attr{
		ioctl.Out(abi.UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, abi.Bytes(&vectors)),
	})...)
	return vectors, err
}

// OpenAsyncEvents returns the file from which [abi.AsyncEventDesc] records are
// read. Queues created afterwards report to it.
func (c *Context) OpenAsyncEvents() (io.ReadCloser, error) {
	var fd Handle
	if err := c.Call(method(abi.UVERBS_OBJECT_ASYNC_EVENT, abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC),
		ioctl.New(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, &fd)); err != nil {
		return nil, err
	}
	return c.Events(sys.FD(fd), "uverbs events")
}

// QueryDevice returns the device's limits and capabilities.
func (c *Context) QueryDevice(data DriverData) (response abi.ExQueryDeviceResp, err error) {
	err = c.write(abi.IB_USER_VERBS_CMD_FLAG_EXTENDED|abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE,
		abi.Bytes(&abi.ExQueryDevice{}), abi.Bytes(&response), data)
	return response, err
}

// QueryPort returns the state of a port.
func (c *Context) QueryPort(port uint8) (response abi.QueryPortRespEx, err error) {
	err = c.Call(method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT),
		ioctl.Uint64(abi.UVERBS_ATTR_QUERY_PORT_PORT_NUM, uint64(port)),
		ioctl.Out(abi.UVERBS_ATTR_QUERY_PORT_RESP, abi.Bytes(&response)))
	return response, err
}

// MaxGIDs is the most entries that fit in the result of one call.
const MaxGIDs = 2047

// QueryGIDs returns the occupied entries of every port's GID table. The kernel
// fails with EINVAL if there are more than capacity.
func (c *Context) QueryGIDs(capacity int) ([]abi.GIDEntry, error) {
	var count uint64
	size := abi.Size[abi.GIDEntry]()
	entries := make([]byte, capacity*size)
	err := c.Call(method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE),
		ioctl.Uint64(abi.UVERBS_ATTR_QUERY_GID_TABLE_ENTRY_SIZE, uint64(size)),
		ioctl.Out(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_ENTRIES, entries),
		ioctl.Out(abi.UVERBS_ATTR_QUERY_GID_TABLE_RESP_NUM_ENTRIES, abi.Bytes(&count)))
	return abi.ViewAll[abi.GIDEntry](entries)[:count], err
}
