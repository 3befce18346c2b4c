package siw

import (
	"encoding/binary"
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

var statuses = [...]driver.Status{
	abi.SIW_WC_SUCCESS:         driver.StatusSuccess,
	abi.SIW_WC_LOC_LEN_ERR:     driver.StatusLocalLength,
	abi.SIW_WC_LOC_PROT_ERR:    driver.StatusLocalProtection,
	abi.SIW_WC_LOC_QP_OP_ERR:   driver.StatusLocalOperation,
	abi.SIW_WC_WR_FLUSH_ERR:    driver.StatusFlushed,
	abi.SIW_WC_BAD_RESP_ERR:    driver.StatusBadResponse,
	abi.SIW_WC_LOC_ACCESS_ERR:  driver.StatusLocalAccess,
	abi.SIW_WC_REM_ACCESS_ERR:  driver.StatusRemoteAccess,
	abi.SIW_WC_REM_INV_REQ_ERR: driver.StatusRemoteInvalidRequest,
	abi.SIW_WC_GENERAL_ERR:     driver.StatusGeneral,
}

type cq struct {
	ring   ring[abi.SIWCQE]
	armed  *atomic.Uint32
	device *device
	wake   func()
	// advanced is the last send queue to report, which may have more that are due.
	advanced *sequence

	// stopped starts a list of the sequences that may have requests to flush. mu guards its changes.
	stopped atomic.Pointer[sequence]
	mu      sync.Mutex
}

func (d *device) NewCQ(config driver.CQConfig, create driver.Command) (driver.CQ, int, error) {
	var response abi.SIWUrespCreateCQ
	if _, err := create(kernel.DriverData{Out: abi.Bytes(&response)}); err != nil {
		return nil, 0, err
	}
	control := abi.Size[abi.SIWCQCtrl]()
	r, err := mapRing[abi.SIWCQE](d, response.CQKey, response.NumCQE, config.Depth, control)
	if err != nil {
		return nil, 0, err
	}
	armed := abi.View[atomic.Uint32](r.memory[len(r.memory)-control:])
	return &cq{ring: r, armed: armed, device: d, wake: config.Wake}, len(r.entries), nil
}

// waiting returns the next entry, or nil.
func (c *cq) waiting() *abi.SIWCQE {
	entry := c.ring.at(c.ring.index)
	if markOf(entry).Load()&validCompletion == 0 {
		return nil
	}
	return entry
}

func (c *cq) Poll(wcs []driver.Completion) (n int) {
	for n < len(wcs) {
		wc := &wcs[n]
		if c.advanced != nil && c.advanced.report(wc, false) {
			n++
			continue
		}
		c.advanced = nil
		switch entry := c.waiting(); {
		case entry != nil:
			if c.decode(wc, entry) {
				n++
			}
			markOf(c.ring.next()).Store(0)
		case c.stopped.Load() == nil:
			return n
		case c.flush(wc):
			n++
		}
	}
	return n
}

// decode reports whether entry is a receive, which is in wc. A send is left to its sequence.
func (c *cq) decode(wc *driver.Completion, entry *abi.SIWCQE) bool {
	status := statuses[min(entry.Status, abi.SIW_WC_GENERAL_ERR)]
	if index, request := driver.SplitTicket(entry.ID); index < driver.FirstSRQ {
		q := c.device.qps.At(index)
		switch {
		case q == nil, status == driver.StatusFlushed:
			return false
		case entry.Opcode != abi.SIW_OP_RECEIVE:
			*q.sends.slot(request), c.advanced = outcome{true, status}, &q.sends
			return false
		}
		q.receives.reported++
	}
	*wc = driver.Completion{
		ID: entry.ID, Op: driver.OpRecv, Status: status, Len: int(entry.Bytes), QP: uint32(binary.NativeEndian.Uint64(entry.BaseQP[:])),
	}
	return true
}

func (*cq) PollOne(*driver.Completion) (owner driver.Index, position, length uint32, timestamp uint64, op driver.Opcode) {
	return 0, 0, 0, 0, driver.Unusual
}

// Arm always asks for the next completion, since siw_rqe_complete takes no receive for solicited.
func (c *cq) Arm(uint32, bool) error {
	c.armed.Store(abi.SIW_NOTIFY_SOLICITED | abi.SIW_NOTIFY_NEXT_COMPLETION)
	return nil
}

func (*cq) Resize(int, driver.Command) ([]driver.Completion, int, error) {
	return nil, 0, driver.TheDevice.Lacks("resizing")
}

func (c *cq) Close() { c.device.kernel.Unmap(c.ring.memory) }
