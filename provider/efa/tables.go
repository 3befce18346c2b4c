package efa

import (
	"sync"
	"sync/atomic"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/kernel"
)

// qpTable finds a QP by its number, which is all that a completion says of it.
type qpTable struct {
	byNumber driver.Table[qp]
	mu       sync.Mutex
	vacated  sync.Cond
}

// add waits for a destroyed QP that had the number, whose last completions are still being collected.
func (t *qpTable) add(q *qp) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for t.byNumber.At(driver.Index(q.number)) != nil {
		t.vacated.Wait()
	}
	t.byNumber.Set(driver.Index(q.number), q)
}

func (t *qpTable) remove(q *qp) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byNumber.Set(driver.Index(q.number), nil)
	t.vacated.Broadcast()
}

// peerTable finds a GID by the number of its address handle. A completion has
// only that, if the PD has a handle for the sender.
type peerTable struct {
	byNumber driver.Table[[16]byte]
	// adding is set under mu, while the adapter may know a number that the table lacks.
	mu     sync.Mutex
	adding atomic.Bool
}

func (d *device) NewAH(config driver.AHConfig, create driver.Command) (driver.Address, error) {
	t := &d.peers
	t.mu.Lock()
	defer t.mu.Unlock()
	t.adding.Store(true)
	defer t.adding.Store(false)
	var response abi.EFAIbvCreateAHResp
	if _, err := create(kernel.DriverData{Out: abi.Bytes(&response)}); err != nil {
		return driver.Address{}, err
	}
	t.byNumber.Set(driver.Index(response.EFAAddressHandle), new(config.Attr.GRH.DGID))
	return driver.Address{uint64(response.EFAAddressHandle)}, nil
}

func (t *peerTable) gid(number uint16) (gid [16]byte) {
	adding := t.adding.Load()
	if adding {
		t.mu.Lock()
		defer t.mu.Unlock()
	}
	if known := t.byNumber.At(driver.Index(number)); known != nil {
		gid = *known
	}
	return gid
}
