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
	byNumber driver.Table[peer]
	// adding is held while the adapter may know a number that the table lacks.
	adding sync.Mutex
	lastPD atomic.Uint32
}

type peer struct {
	pd  driver.PD
	gid [16]byte
}

func (d *device) NewPD(create driver.Command) (driver.PD, error) {
	return driver.PD(d.peers.lastPD.Add(1)), create.Bare()
}

func (d *device) NewAH(config driver.AHConfig, create driver.Command) (driver.Address, error) {
	d.peers.adding.Lock()
	defer d.peers.adding.Unlock()
	var response abi.EFAIbvCreateAHResp
	if _, err := create(kernel.DriverData{Out: abi.Bytes(&response)}); err != nil {
		return driver.Address{}, err
	}
	d.peers.byNumber.Set(driver.Index(response.EFAAddressHandle), &peer{config.PD, config.Attr.GRH.DGID})
	// This is the second word of a send entry, without the immediate.
	return driver.Address{uint64(response.EFAAddressHandle) << 32}, nil
}

// gid waits only if the entry is missing, or may be left from a PD that is gone.
func (t *peerTable) gid(pd driver.PD, number uint16) (gid [16]byte) {
	known := t.byNumber.At(driver.Index(number))
	if known == nil || known.pd != pd {
		t.adding.Lock()
		known = t.byNumber.At(driver.Index(number))
		t.adding.Unlock()
	}
	if known != nil {
		gid = known.gid
	}
	return gid
}
