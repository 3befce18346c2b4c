package simkernel

import (
	"math/bits"
	"time"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
	"github.com/goverbs/goverbs/internal/kernel"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sys"
)

// log2 rounds up, and is zero for zero.
func log2(n uint32) int { return bits.Len32(max(n, 1) - 1) }

// addQueue makes an object of a queue that the engine has created.
func (n *node) addQueue(s source, to route, r *record, destroy func(number uint32) error) kernel.Handle {
	to.async = n.async
	n.routes.add(s, to)
	n.records[r.address()] = r
	return n.add(func() error {
		if err := destroy(s.number); err != nil {
			return err
		}
		n.routes.remove(s)
		delete(n.records, r.address())
		return nil
	})
}

type cq struct {
	number    uint32
	entrySize int
	realTime  bool
}

// cqRing has room for depth entries and one more. It returns the actual depth.
func cqRing(address uint64, depth uint32, entrySize int) (engine.CQRing, uint32) {
	ring := engine.CQRing{Buffer: engine.Contiguous(address), LogSize: log2(depth + 1), EntrySize: entrySize}
	return ring, 1<<ring.LogSize - 1
}

func (n *node) createCQ(c ioctl.Call) error {
	request := ioctl.Input[abi.Mlx5CreateCQ](c, driverIn)
	ring, depth := cqRing(request.BufAddr, ioctl.Input[uint32](c, abi.UVERBS_ATTR_CREATE_CQ_CQE), int(request.CQESize))
	r := n.newRecord(request.DBAddr, n.uars[uint32(request.UARPageIndex)])
	number, err := n.engine.CreateCQ(engine.CQConfig{CQRing: ring, Record: r.busAddress(), UAR: r.uar.number})
	if err != nil {
		return err
	}
	handle := n.addQueue(source{kindCQ, number}, n.cqRoute(c), r, n.engine.DestroyCQ)
	n.cqs[handle] = &cq{number, ring.EntrySize, request.Flags&abi.MLX5_IB_CREATE_CQ_FLAGS_REAL_TIME_TS != 0}
	c.SetObject(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, handle)
	ioctl.Output(c, abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, depth)
	ioctl.Output(c, driverOut, abi.Mlx5CreateCQResp{CQN: number})
	return nil
}

func (n *node) cqRoute(c ioctl.Call) route {
	return route{
		token:   ioctl.Input[uint64](c, abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE),
		channel: n.files[sys.FD(c.Object(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL))],
	}
}

func (n *node) resizeCQ(c ioctl.Call) error {
	request, memory := ioctl.Input[abi.ResizeCQ](c, coreIn), ioctl.Input[abi.Mlx5ResizeCQ](c, driverIn)
	ring, depth := cqRing(memory.BufAddr, request.CQE, int(memory.CQESize))
	ioctl.Output(c, coreOut, abi.ResizeCQResp{CQE: depth})
	return n.engine.ResizeCQ(n.cqs[kernel.Handle(request.CQHandle)].number, ring)
}

func (n *node) moderateCQ(c ioctl.Call) error {
	r := ioctl.Input[abi.ExModifyCQ](c, coreIn)
	return n.engine.ModerateCQ(n.cqs[kernel.Handle(r.CQHandle)].number,
		engine.Moderation{Count: int(r.Attr.CQCount), Period: time.Duration(r.Attr.CQPeriod) * time.Microsecond})
}

func (n *node) createSRQ(c ioctl.Call) error {
	request := ioctl.Input[abi.Mlx5CreateSRQ](c, driverIn)
	depth, sges := ioctl.Input[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_WR), ioctl.Input[uint32](c, abi.UVERBS_ATTR_CREATE_SRQ_MAX_SGE)
	// One entry is spare, and each starts with a link.
	ring := engine.ReceiveRing{LogSize: log2(depth + 1), Stride: driver.CeilPow2(1+int(sges)) * segmentSize}
	r := n.newRecord(request.DBAddr, nil)
	config := engine.SRQConfig{
		ReceiveRing: ring, Buffer: engine.Contiguous(request.BufAddr), Record: r.busAddress(),
		PD: uint32(c.Object(abi.UVERBS_ATTR_CREATE_SRQ_PD_HANDLE)),
	}
	if c.Has(abi.UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE) {
		config.XRCD = n.opened[c.Object(abi.UVERBS_ATTR_CREATE_SRQ_XRCD_HANDLE)].number
		config.CQ, config.UserIndex = n.cqs[c.Object(abi.UVERBS_ATTR_CREATE_SRQ_CQ_HANDLE)].number, request.Uidx
	}
	number, err := n.engine.CreateSRQ(config)
	if err != nil {
		return err
	}
	if config.XRCD != 0 {
		ioctl.Output(c, abi.UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM, number)
	}
	to := route{token: ioctl.Input[uint64](c, abi.UVERBS_ATTR_CREATE_SRQ_USER_HANDLE)}
	handle := n.addQueue(source{kindSRQ, number}, to, r, n.engine.DestroySRQ)
	n.srqs[handle] = number
	c.SetObject(abi.UVERBS_ATTR_CREATE_SRQ_HANDLE, handle)
	return nil
}

func (n *node) modifySRQ(c ioctl.Call) error {
	request := ioctl.Input[abi.ModifySRQ](c, coreIn)
	return n.engine.ArmSRQ(n.srqs[kernel.Handle(request.SRQHandle)], uint16(request.SRQLimit))
}

func (n *node) querySRQ(c ioctl.Call) error {
	config, err := n.engine.QuerySRQ(n.srqs[kernel.Handle(ioctl.Input[abi.QuerySRQ](c, coreIn).SRQHandle)])
	ioctl.Output(c, coreOut, abi.QuerySRQResp{
		MaxWR: 1<<config.LogSize - 1, MaxSGE: uint32(config.Stride/segmentSize - 1), SRQLimit: uint32(config.Limit),
	})
	return err
}
