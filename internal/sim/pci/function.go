// Package pci presents a Go value to a QEMU guest as a PCI function with
// memory BARs and MSI-X.
package pci

import (
	"encoding/binary"
	"sync"
)

// BARs is how many ranges of memory a function can have.
const BARs = 6

// BAR handles the guest's accesses to one range of a function's memory.
type BAR interface {
	Read(offset int, data []byte)
	Write(offset int, data []byte)
}

// Device is what stands behind a function. All but Close is called from one goroutine.
type Device struct {
	BARs  [BARs]BAR
	Reset func()
	// Close is called once the guest has gone. The device touches no RAM afterwards.
	Close func()
}

// Config describes a function.
type Config struct {
	Vendor, Device uint16
	Class          uint32
	BARSizes       [BARs]int // powers of two, or zero where there is no BAR
	Vectors        int
	TableOffset    int // of the MSI-X table in BAR 0; the pending bits follow it
}

// Configuration space: include/uapi/linux/pci_regs.h.
const (
	configSize = 256
	barWidth   = 4

	regVendor          = 0x00
	regDevice          = 0x02
	regCommand         = 0x04
	regStatus          = 0x06
	regClass           = 0x08
	regCacheLine       = 0x0c
	regBAR             = 0x10
	regSubsystemVendor = 0x2c
	regCapabilities    = 0x34
	regInterruptLine   = 0x3c
	regMSIX            = 0x40
	regMSIXControl     = regMSIX + 2
	regMSIXTable       = regMSIX + 4
	regMSIXPending     = regMSIX + 8

	commandWritable    = 0x0546 // memory, bus master, parity, SERR, INTx disable
	statusCapabilities = 0x10
	capabilityMSIX     = 0x11
	msixEnable         = 0x8000
	msixMaskAll        = 0x4000

	entrySize    = 16
	entryData    = 8
	entryControl = 12
	entryMasked  = 1
)

var le = binary.LittleEndian

// Function is a PCI function's configuration space and interrupts. Interrupt
// may be called from any goroutine.
type Function struct {
	config Config
	// signal delivers a message-signalled interrupt.
	signal func(address uint64, data uint32)

	mu              sync.Mutex
	space, writable [configSize]byte
	table           []byte
	pending         []bool
}

func newFunction(config Config, signal func(address uint64, data uint32)) *Function {
	f := &Function{config: config, signal: signal}
	f.reset()
	return f
}

func (f *Function) reset() {
	f.mu.Lock()
	defer f.mu.Unlock()
	c := f.config
	f.table, f.pending = make([]byte, c.Vectors*entrySize), make([]bool, c.Vectors)
	for vector := range c.Vectors {
		f.table[vector*entrySize+entryControl] = entryMasked
	}

	clear(f.space[:])
	le.PutUint16(f.space[regVendor:], c.Vendor)
	le.PutUint16(f.space[regDevice:], c.Device)
	le.PutUint16(f.space[regStatus:], statusCapabilities)
	le.PutUint32(f.space[regClass:], c.Class<<8) // above the revision
	le.PutUint16(f.space[regSubsystemVendor:], c.Vendor)
	f.space[regCapabilities] = regMSIX
	f.space[regMSIX] = capabilityMSIX
	le.PutUint16(f.space[regMSIXControl:], uint16(c.Vectors-1))
	le.PutUint32(f.space[regMSIXTable:], uint32(c.TableOffset))
	le.PutUint32(f.space[regMSIXPending:], uint32(c.TableOffset+len(f.table)))

	le.PutUint16(f.writable[regCommand:], commandWritable)
	for i, size := range c.BARSizes {
		le.PutUint32(f.writable[regBAR+i*barWidth:], uint32(-size))
	}
	le.PutUint16(f.writable[regMSIXControl:], msixEnable|msixMaskAll)
	f.writable[regCacheLine], f.writable[regInterruptLine] = 0xff, 0xff
}

func (f *Function) readConfig(offset int, data []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if offset < configSize {
		copy(data, f.space[offset:])
	}
}

func (f *Function) writeConfig(offset int, data []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for i, b := range data {
		if at := offset + i; at < configSize {
			f.space[at] = f.space[at]&^f.writable[at] | b&f.writable[at]
		}
	}
	f.deliver()
}

// decode returns the BAR that an address is in, and its offset there.
func (f *Function) decode(address uint64) (bar, offset int, ok bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for i, size := range f.config.BARSizes {
		if at := address - uint64(le.Uint32(f.space[regBAR+i*barWidth:])); at < uint64(size) {
			return i, int(at), true
		}
	}
	return 0, 0, false
}

// accessTable reads or writes the MSI-X table, if that is what an offset of BAR 0 is in.
func (f *Function) accessTable(offset int, data []byte, write bool) bool {
	offset -= f.config.TableOffset
	if offset < 0 || offset >= f.config.Vectors*entrySize {
		return false
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if write {
		copy(f.table[offset:], data)
		f.deliver()
	} else {
		copy(data, f.table[offset:])
	}
	return true
}

// Interrupt signals a vector now, or when the guest unmasks it.
func (f *Function) Interrupt(vector int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pending[vector] = true
	f.deliver()
}

func (f *Function) deliver() {
	if le.Uint16(f.space[regMSIXControl:])&(msixEnable|msixMaskAll) != msixEnable {
		return
	}
	for vector, pending := range f.pending {
		if entry := f.table[vector*entrySize:]; pending && entry[entryControl]&entryMasked == 0 {
			f.pending[vector] = false
			f.signal(le.Uint64(entry), le.Uint32(entry[entryData:]))
		}
	}
}
