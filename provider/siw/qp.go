package siw

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

type qp struct {
	send            ring[abi.SIWSQE]
	recv            ring[abi.SIWRQE]
	sends, receives sequence
	doorbell        kernel.Hint
	device          *device
}

func (d *device) NewQP(config driver.QPConfig, create driver.Command) (driver.QP, driver.QPInfo, error) {
	var response abi.SIWUrespCreateQP
	reply, err := create(kernel.DriverData{Out: abi.Bytes(&response)})
	if err != nil {
		return nil, driver.QPInfo{}, err
	}
	q := &qp{
		sends:    sequence{cq: config.SendCQ.(*cq), owner: config.Index, op: driver.OpSend, early: make([]outcome, driver.CeilPow2(config.SendDepth))},
		receives: sequence{cq: config.RecvCQ.(*cq), owner: config.Index, op: driver.OpRecv},
		device:   d,
	}
	var errs [3]error
	q.doorbell, errs[0] = d.kernel.PrepareDoorbell(reply.Handle)
	q.send, errs[1] = mapRing[abi.SIWSQE](d, response.SQKey, response.NumSQE, config.SendDepth, 0)
	if config.RecvDepth != 0 {
		q.recv, errs[2] = mapRing[abi.SIWRQE](d, response.RQKey, response.NumRQE, config.RecvDepth, 0)
	}
	if err := errors.Join(errs[:]...); err != nil {
		q.Close()
		return nil, driver.QPInfo{}, err
	}
	d.qps.Set(config.Index, q)
	return q, driver.QPInfo{Granted: reply.Sizes, Fast: encoded, SignalsAll: true}, nil
}

func (q *qp) Modify(change driver.Change, modify driver.Command) (moved driver.Moved, err error) {
	switch {
	case change.To == driver.StateRTS:
		// The kernel has made this move. To repeat it would lock the QP, and what arrives
		// meanwhile is left unread until more does (siw_qp_llp_data_ready). A doorbell only checks.
		if err := q.doorbell.RunLong(); err != nil {
			return moved, fmt.Errorf("package cm has not connected the QP: %w", err)
		}
		return moved, nil
	case q.sends.stopped.Load():
		return moved, nil
	}
	if err := modify.Bare(); err != nil || change.To != driver.StateError {
		return moved, err
	}
	q.sends.stop()
	q.receives.stop()
	return moved, nil
}

// ring has the kernel send, which it does inside the call for as long as TCP has room.
// A connection that is closing refuses, and its requests are about to be flushed.
func (q *qp) ring() error {
	if err := q.doorbell.RunLong(); !errors.Is(err, syscall.ENOTCONN) {
		return err
	}
	return nil
}

// Unfinished is never called, since every send has a completion.
func (*qp) Unfinished() uint32 { return 0 }

func (q *qp) Close() {
	q.device.qps.Set(q.sends.owner, nil)
	q.device.kernel.Unmap(q.send.memory)
	q.device.kernel.Unmap(q.recv.memory)
}
