package simkernel

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
)

// domain is an XRC domain, which the nodes of one adapter may share.
type domain struct {
	number uint32
	// file is nil for a domain that nobody else can open.
	file fs.FileInfo
	// opens counts the handles of the domain, and qps those of each QP in it.
	opens int
	qps   map[uint32]int
}

// Lend describes the file while it can, since a descriptor means little on some systems.
func (n *node) Lend(file *os.File, use func(fd uintptr)) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	n.fabric.mu.Lock()
	n.lastHandle++
	fd := uintptr(n.lastHandle)
	n.lent[fd] = info
	n.fabric.mu.Unlock()
	use(fd)
	n.fabric.mu.Lock()
	defer n.fabric.mu.Unlock()
	delete(n.lent, fd)
	return nil
}

func (n *node) openDomain(c ioctl.Call) (err error) {
	x := &domain{file: n.lent[uintptr(ioctl.Input[abi.OpenXRCD](c, coreIn).FD)], qps: map[uint32]int{}}
	if i := slices.IndexFunc(n.domains, func(other *domain) bool { return os.SameFile(x.file, other.file) }); i >= 0 {
		x = n.domains[i]
	} else if x.number, err = n.engine.AllocXRCD(); err != nil {
		return err
	} else {
		n.domains = append(n.domains, x)
	}
	x.opens++
	handle := n.add(func() error {
		if x.opens--; x.opens > 0 {
			return nil
		}
		n.domains = slices.DeleteFunc(n.domains, func(other *domain) bool { return other == x })
		return n.engine.FreeXRCD(x.number)
	})
	n.opened[handle] = x
	ioctl.Output(c, coreOut, abi.OpenXRCDResp{XRCDHandle: uint32(handle)})
	return nil
}

func (n *node) createDomainQP(c ioctl.Call) error {
	x := n.opened[c.Object(abi.UVERBS_ATTR_CREATE_QP_XRCD_HANDLE)]
	number, err := n.engine.CreateQP(engine.QPConfig{Transport: engine.XRC, XRCD: x.number})
	if err != nil {
		return err
	}
	n.routes.add(source{kindQP, number}, route{token: qpRoute(c).token, async: n.async})
	n.announceQP(c, n.holdQP(x, number), &qp{number: number, transport: engine.XRC})
	return nil
}

func (n *node) openQP(c ioctl.Call) error {
	r := ioctl.Input[abi.OpenQP](c, coreIn)
	x := n.opened[kernel.Handle(r.PDHandle)]
	if x.qps[r.QPN] == 0 {
		return syscall.EINVAL
	}
	handle := n.holdQP(x, r.QPN)
	n.qps[handle] = &qp{number: r.QPN, transport: engine.XRC}
	ioctl.Output(c, coreOut, abi.CreateQPResp{QPHandle: uint32(handle), QPN: r.QPN})
	return nil
}

func (n *node) holdQP(x *domain, number uint32) kernel.Handle {
	x.qps[number]++
	return n.add(func() error {
		if x.qps[number]--; x.qps[number] > 0 {
			return nil
		}
		delete(x.qps, number)
		defer n.routes.remove(source{kindQP, number})
		return n.engine.DestroyQP(number)
	})
}

func (n *node) createTarget(c ioctl.Call, request abi.Mlx5CreateQP) error {
	q := &qp{pd: uint32(c.Object(abi.UVERBS_ATTR_CREATE_QP_PD_HANDLE)), transport: engine.DCT, responderDepth: 1, target: &engine.DCTConfig{
		Key: request.SQBufAddr, UserIndex: request.Uidx,
		SRQ: n.srqs[c.Object(abi.UVERBS_ATTR_CREATE_QP_SRQ_HANDLE)], CQ: n.cqs[c.Object(abi.UVERBS_ATTR_CREATE_QP_RECV_CQ_HANDLE)].number,
	}}
	n.announceQP(c, n.add(func() error {
		if q.number == 0 {
			return nil
		}
		return errors.Join(n.engine.DrainDCT(q.number), n.engine.DestroyQP(q.number))
	}), q)
	return nil
}

func (n *node) modifyTarget(c ioctl.Call, q *qp, r *abi.ModifyQP) (err error) {
	if r.QPState == stateInit {
		q.access, q.target.Attr.Path.PKeyIndex = r.QPAccessFlags, int(r.PkeyIndex)
		return nil
	}
	r.PkeyIndex = uint16(q.target.Attr.Path.PKeyIndex)
	q.target.Attr = q.decodeAttr(r)
	q.number, err = n.engine.CreateDCT(*q.target)
	ioctl.Output(c, driverOut, abi.Mlx5ModifyQPResp{Dctn: q.number})
	return err
}
