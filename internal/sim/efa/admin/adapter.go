// Package admin is the face that an EFA adapter shows to the kernel: its registers,
// admin queue and event queues, and the ranges in which queues and doorbells lie.
// Layouts are those of drivers/infiniband/hw/efa in Linux 6.12.
package admin

import (
	"encoding/binary"
	"fmt"
	"sync"

	"github.com/goverbs/goverbs/internal/sim/efa/engine"
)

var le = binary.LittleEndian

// Vectors is how many interrupts an adapter has: the admin queue's, and one for each event queue.
const Vectors = 1 + maxEQs

// Config describes an adapter.
type Config struct {
	// Unit sets the adapters of a fabric apart, and is the seed of each.
	Unit      uint8
	Memory    engine.Memory
	Interrupt func(vector int)
	// Fault receives a driver's mistakes, as [engine.Config] has it.
	Fault func(error)
}

// Adapter is one PCI function. It and its ranges are for one goroutine.
type Adapter struct {
	config    Config
	engine    *engine.Device
	registers [registersEnd / registerSize]uint32
	// consumed counts commands. Their completions go to replies.
	consumed uint16
	replies  *engine.Ring
	uars     [maxUARs]bool
	// The queue that each doorbell page, and a QP's send ring, was last given to.
	queues [engine.MaxQPs + engine.MaxCQs]uint32

	// eqMu is taken under the fabric's lock, by whichever goroutine completes a request.
	eqMu sync.Mutex
	eqs  [maxEQs]*eventQueue
}

// New adds an adapter to a fabric.
func New(fabric *engine.Fabric, config Config) *Adapter {
	a := &Adapter{config: config}
	a.engine = fabric.Attach(engine.Config{
		Memory: config.Memory, GID: a.gid(), Seed: uint64(config.Unit), Event: a.raise, Fault: config.Fault,
	})
	a.Reset()
	return a
}

// gid is link-local, as if made from a MAC address.
func (a *Adapter) gid() engine.GID {
	return engine.GID{0xfe, 0x80, 8: 0x00, 0x0e, 0xfa, 0xff, 0xfe, 0x00, 0x00, a.config.Unit + 1}
}

// Reset returns the adapter to its state at power-on.
func (a *Adapter) Reset() {
	a.engine.Reset()
	a.resetRegisters()
	a.consumed, a.replies, a.uars = 0, nil, [maxUARs]bool{}
	for page := range a.queues {
		a.queues[page] = noQueue
	}
	a.eqMu.Lock()
	defer a.eqMu.Unlock()
	clear(a.eqs[:])
}

// Close takes the adapter off its fabric. It touches no memory afterwards.
func (a *Adapter) Close() { a.engine.Close() }

func (a *Adapter) faultf(format string, args ...any) { a.config.Fault(fmt.Errorf(format, args...)) }
