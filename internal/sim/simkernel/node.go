package simkernel

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sys"
)

// node is one opening of an adapter.
type node struct {
	*Adapter
	async *eventFile
	files map[sys.FD]*eventFile
	// destroyers has a function for each live object.
	destroyers map[kernel.Handle]func() error
	uars       map[uint32]*uar
	cqs        map[kernel.Handle]*cq
	qps        map[kernel.Handle]*qp
	srqs       map[kernel.Handle]uint32
	keys       map[kernel.Handle]uint32
	opened     map[kernel.Handle]*domain
	// lent has the files that commands are using.
	lent map[uintptr]fs.FileInfo
	// number is unique among the adapter's nodes.
	number uint32
	// records is keyed by the address of the provider's record.
	records map[uint64]*record
}

func (a *Adapter) newNode() *node {
	n := &node{
		Adapter: a, async: newEventFile(), files: map[sys.FD]*eventFile{}, destroyers: map[kernel.Handle]func() error{},
		uars: map[uint32]*uar{}, cqs: map[kernel.Handle]*cq{}, qps: map[kernel.Handle]*qp{}, srqs: map[kernel.Handle]uint32{},
		keys: map[kernel.Handle]uint32{}, opened: map[kernel.Handle]*domain{}, lent: map[uintptr]fs.FileInfo{}, records: map[uint64]*record{},
	}
	a.routes.listen(n.async)
	a.fabric.mu.Lock()
	defer a.fabric.mu.Unlock()
	a.lastHandle++
	a.nodes[n], n.number = struct{}{}, uint32(a.lastHandle)
	return n
}

func (n *node) PKey(_ string, _, index int) (uint16, error) { return n.port.PKeys[index], nil }

func (n *node) Events(fd sys.FD, _ string) (io.ReadCloser, error) {
	n.fabric.mu.Lock()
	defer n.fabric.mu.Unlock()
	return n.files[fd], nil
}

func (n *node) addFile(file *eventFile) sys.FD {
	fd := sys.FD(len(n.files))
	n.files[fd] = file
	return fd
}

// Close destroys what is left, each object before the older ones that it may use.
func (n *node) Close() (err error) {
	n.routes.ignore(n.async)
	err = n.async.Close()
	n.unlessRemoved(func() {
		delete(n.nodes, n)
		for _, handle := range slices.Backward(slices.Sorted(maps.Keys(n.destroyers))) {
			err = errors.Join(err, n.destroy(handle))
		}
	})
	return err
}

// add makes an object. One that the engine knows nothing of has no destroyer.
func (n *node) add(destroyer func() error) kernel.Handle {
	n.lastHandle++
	n.destroyers[n.lastHandle] = destroyer
	return n.lastHandle
}

func (n *node) destroy(handle kernel.Handle) error {
	if destroyer := n.destroyers[handle]; destroyer != nil {
		if err := destroyer(); err != nil {
			return err
		}
	}
	delete(n.destroyers, handle)
	delete(n.cqs, handle)
	delete(n.qps, handle)
	delete(n.srqs, handle)
	delete(n.keys, handle)
	delete(n.opened, handle)
	return nil
}

// destroyObject serves every type, since each has its handle as the first attribute.
func (n *node) destroyObject(c ioctl.Call) error {
	return n.destroy(c.Object(abi.UVERBS_ATTR_DESTROY_PD_HANDLE))
}

func method(object, id uint16) ioctl.Method { return ioctl.Method{Object: object, ID: id} }

var methods = map[ioctl.Method]func(*node, ioctl.Call) error{
	method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_GET_CONTEXT):            (*node).getContext,
	method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_PORT):             (*node).queryPort,
	method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_QUERY_GID_TABLE):        (*node).queryGIDs,
	method(abi.UVERBS_OBJECT_ASYNC_EVENT, abi.UVERBS_METHOD_ASYNC_EVENT_ALLOC): (*node).openAsyncEvents,
	method(abi.MLX5_IB_OBJECT_UAR, abi.MLX5_IB_METHOD_UAR_OBJ_ALLOC):           (*node).allocUAR,
	method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE):                  (*node).createCQ,
	method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_CREATE):                  (*node).createQP,
	method(abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_CREATE):                (*node).createSRQ,
	method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_REG_DMABUF_MR):              func(*node, ioctl.Call) error { return syscall.EOPNOTSUPP },
	method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_ADVISE_MR):                  func(*node, ioctl.Call) error { return nil },
	method(abi.MLX5_IB_OBJECT_DEVX, abi.MLX5_IB_METHOD_DEVX_OTHER):             (*node).queryFirmware,

	method(abi.UVERBS_OBJECT_PD, abi.UVERBS_METHOD_PD_DESTROY):     (*node).destroyObject,
	method(abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY):     (*node).destroyObject,
	method(abi.UVERBS_OBJECT_MW, abi.UVERBS_METHOD_MW_DESTROY):     (*node).destroyObject,
	method(abi.UVERBS_OBJECT_AH, abi.UVERBS_METHOD_AH_DESTROY):     (*node).destroyObject,
	method(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY):     (*node).destroyObject,
	method(abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY):     (*node).destroyObject,
	method(abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_DESTROY):   (*node).destroyObject,
	method(abi.UVERBS_OBJECT_XRCD, abi.UVERBS_METHOD_XRCD_DESTROY): (*node).destroyObject,
	method(abi.UVERBS_OBJECT_FLOW, abi.UVERBS_METHOD_FLOW_DESTROY): (*node).destroyObject,
}

// writes are the commands that have no method of their own.
var writes = map[uint64]func(*node, ioctl.Call) error{
	abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE: (*node).queryDevice,
	abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_MODIFY_CQ:    (*node).moderateCQ,
	abi.IB_USER_VERBS_CMD_FLAG_EXTENDED | abi.IB_USER_VERBS_EX_CMD_CREATE_FLOW:  (*node).createFlow,

	abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: (*node).createChannel,
	abi.IB_USER_VERBS_CMD_ALLOC_PD:            (*node).allocPD,
	abi.IB_USER_VERBS_CMD_REG_MR:              (*node).registerMR,
	abi.IB_USER_VERBS_CMD_REREG_MR:            (*node).reregisterMR,
	abi.IB_USER_VERBS_CMD_OPEN_XRCD:           (*node).openDomain,
	abi.IB_USER_VERBS_CMD_OPEN_QP:             (*node).openQP,
	abi.IB_USER_VERBS_CMD_ALLOC_MW:            (*node).allocMW,
	abi.IB_USER_VERBS_CMD_CREATE_AH:           (*node).createAH,
	abi.IB_USER_VERBS_CMD_RESIZE_CQ:           (*node).resizeCQ,
	abi.IB_USER_VERBS_CMD_MODIFY_QP:           (*node).modifyQP,
	abi.IB_USER_VERBS_CMD_QUERY_QP:            (*node).queryQP,
	abi.IB_USER_VERBS_CMD_ATTACH_MCAST:        (*node).attachMulticast,
	abi.IB_USER_VERBS_CMD_DETACH_MCAST:        (*node).detachMulticast,
	abi.IB_USER_VERBS_CMD_MODIFY_SRQ:          (*node).modifySRQ,
	abi.IB_USER_VERBS_CMD_QUERY_SRQ:           (*node).querySRQ,
}

// The attributes of those commands, and of the driver's part of any.
const (
	coreIn, coreOut     = abi.UVERBS_ATTR_CORE_IN, abi.UVERBS_ATTR_CORE_OUT
	driverIn, driverOut = abi.UVERBS_ATTR_UHW_IN, abi.UVERBS_ATTR_UHW_OUT
)

// A dialect is the commands that a kernel driver has, on its type of node.
type dialect[N any] struct {
	methods map[ioctl.Method]func(N, ioctl.Call) error
	writes  map[uint64]func(N, ioctl.Call) error
	errnos  map[error]syscall.Errno
}

func (d dialect[N]) serve(a *Adapter, n N, c ioctl.Call) error {
	handle, missing := d.methods[c.Method()], syscall.EPROTONOSUPPORT
	if c.Method() == method(abi.UVERBS_OBJECT_DEVICE, abi.UVERBS_METHOD_INVOKE_WRITE) {
		handle, missing = d.writes[ioctl.Input[uint64](c, abi.UVERBS_ATTR_WRITE_CMD)], syscall.EOPNOTSUPP
	}
	if handle == nil {
		return missing
	}
	var err error = syscall.EIO
	a.unlessRemoved(func() { err = d.withErrno(handle(n, c)) })
	return err
}

func (n *node) Ioctl(message []byte) error {
	return dialect[*node]{methods, writes, errnos}.serve(n.Adapter, n, message)
}

// errnos follows cmd_status_to_err in mlx5_core.
var errnos = map[error]syscall.Errno{
	engine.ErrParameter: syscall.EINVAL, engine.ErrNoObject: syscall.EINVAL, engine.ErrState: syscall.EINVAL,
	engine.ErrTooSmall: syscall.EINVAL, engine.ErrInUse: syscall.EBUSY, engine.ErrLimit: syscall.EAGAIN,
}

func (d dialect[N]) withErrno(err error) error {
	for cause, errno := range d.errnos {
		if errors.Is(err, cause) {
			return fmt.Errorf("%w: %w", err, errno)
		}
	}
	return err
}

func (n *node) openAsyncEvents(c ioctl.Call) error {
	c.SetObject(abi.UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, kernel.Handle(n.addFile(n.async)))
	return nil
}

func (n *node) createChannel(c ioctl.Call) error {
	ioctl.Output(c, coreOut, abi.CreateCompChannelResp{FD: uint32(n.addFile(newEventFile()))})
	return nil
}
