// Package firmware is the face that the ConnectX model shows to mlx5_core: the
// registers of its BAR, its commands and its event queues. It turns commands
// into calls of an [engine.Device].
package firmware

import (
	"encoding/binary"
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
)

// The shape of the BAR. UAR n is its page n.
const (
	BARSize     = 32 << 20
	Vectors     = 32
	TableOffset = 0x3000 // of the MSI-X table, which the PCI function keeps
	firstUAR    = 16
)

// Profile is a kind of adapter. The zero value is RoCE with every feature.
type Profile struct {
	InfiniBand    bool
	SecondPort    bool // InfiniBand only
	NeedsGRH      bool // InfiniBand only
	NoBlueFlame   bool
	NoAtomics     bool
	NoDEVX        bool // there are no user contexts, and so no indirect keys but windows
	BusAtomics    bool // atomics are PCIe's own, which only a user context can ask about
	UAR4K         bool
	InlineHeaders bool // asks that a frame's Ethernet header be in its WQE
	RealTime      bool
	ECE           bool
	UARs          int // the most that can be allocated, the kernel's included; zero fills the BAR
}

// Config describes one adapter.
type Config struct {
	Profile
	Unit      uint8 // tells the adapters of a fabric apart; from zero
	Memory    engine.Memory
	Interrupt func(vector int)
	// Fault receives driver mistakes for which hardware has no error.
	Fault func(error)
}

// Firmware is one adapter's BAR. Its methods must be called from one goroutine.
type Firmware struct {
	config Config
	device *engine.Device
	events eventQueues
	session
}

// session is what a reset clears.
type session struct {
	commandQueue     uint64
	heartbeat        uint32
	general          []byte // the general capabilities, as the driver has set them
	frameSize        uint64
	description      [64]byte
	lastID, lastUser uint32
	domains          map[uint32]*domain
	senders          map[uint32]uint32 // the transport domain of each TIS
	receivers        map[uint32]engine.Receiver
	flowGroups       map[uint32]flowGroup
	// The contexts that objects were created with, for queries.
	qpContexts, srqContexts, dctContexts map[uint32][]byte
	tests                                remote.Server
	// ece has the options of the QPs that take part in ECE.
	ece map[uint32]uint32
}

// New adds an adapter to a fabric.
func New(fabric *engine.Fabric, config Config) *Firmware {
	f := &Firmware{config: config}
	f.events.config = &f.config
	uars := config.UARs
	if uars == 0 {
		uars = BARSize/engine.UARSize - firstUAR
	}
	f.device = fabric.Attach(engine.Config{
		Memory:      config.Memory,
		Ports:       f.ports(),
		FirstUAR:    firstUAR,
		UARs:        uint32(uars),
		NoBlueFlame: config.NoBlueFlame,
		NoAtomics:   config.NoAtomics,
		Event:       f.events.forward,
		Fault:       config.Fault,
	})
	f.Reset()
	return f
}

// Reset returns the adapter to its state at power-on.
func (f *Firmware) Reset() {
	f.device.Reset()
	f.events.reset()
	f.session = session{
		general:     f.generalCapabilities(),
		frameSize:   defaultFrameSize,
		qpContexts:  make(map[uint32][]byte),
		srqContexts: make(map[uint32][]byte),
		dctContexts: make(map[uint32][]byte),
		domains:     make(map[uint32]*domain),
		senders:     make(map[uint32]uint32),
		receivers:   make(map[uint32]engine.Receiver),
		flowGroups:  make(map[uint32]flowGroup),
		ece:         make(map[uint32]uint32),
	}
	copy(f.description[:], "ConnectX model")
}

// Close stops the adapter. It touches no memory afterwards.
func (f *Firmware) Close() { f.device.Close() }

// struct mlx5_init_seg in include/linux/mlx5/device.h. The rest of it reads as
// zero, which means healthy, ready, and default timeouts.
const (
	regFirmwareVersion  = 0x0000
	regInterfaceVersion = 0x0004
	regCommandQueueHigh = 0x0010
	regCommandQueueLow  = 0x0014
	regCommandDoorbell  = 0x0018
	regTicksHigh        = 0x1000
	regTicksLow         = 0x1004
	regHeartbeat        = 0x1010
	regRealTimeHigh     = 0x1040
	regRealTimeLow      = 0x1044

	firmwareVersion  = 35<<16 | 16  // 16.35
	interfaceVersion = 5<<16 | 1000 // of commands; then the firmware's third number
	commandQueueBits = logCommandSlots<<4 | logCommandSize
	pageMask         = 1<<pageShift - 1
	pageShift        = 12
)

// Read is a load from the BAR.
func (f *Firmware) Read(offset int, data []byte) {
	if uar := offset / engine.UARSize; uar >= firstUAR {
		f.device.ReadUAR(uint32(uar), offset%engine.UARSize)
		return
	}
	for len(data) > 0 {
		var word [4]byte
		binary.BigEndian.PutUint32(word[:], f.register(offset&^3))
		n := copy(data, word[offset%4:])
		data, offset = data[n:], offset+n
	}
}

func (f *Firmware) register(offset int) uint32 {
	switch offset {
	case regFirmwareVersion:
		return firmwareVersion
	case regInterfaceVersion:
		return interfaceVersion
	case regCommandQueueHigh:
		return uint32(f.commandQueue >> 32)
	case regCommandQueueLow:
		return uint32(f.commandQueue) | commandQueueBits
	case regTicksHigh:
		return uint32(f.device.Ticks() >> 32)
	case regTicksLow:
		return uint32(f.device.Ticks())
	case regRealTimeHigh:
		return uint32(f.device.RealTime() >> 32)
	case regRealTimeLow:
		return uint32(f.device.RealTime())
	case regHeartbeat:
		f.heartbeat++
		return f.heartbeat
	}
	return 0
}

// Write is a store to the BAR.
func (f *Firmware) Write(offset int, data []byte) {
	uar, within := offset/engine.UARSize, offset%engine.UARSize
	switch {
	case uar >= firstUAR && (within == eqArmOffset || within == eqUpdateOffset) && len(data) == 4:
		f.events.ring(uint32(uar), within == eqArmOffset, data)
	case uar >= firstUAR:
		f.device.WriteUAR(uint32(uar), within, data)
	case len(data) != 4 || !f.setRegister(offset, binary.BigEndian.Uint32(data)):
		f.config.Fault(fmt.Errorf("write of %x to the BAR at %#x, where there is no such register", data, offset))
	}
}

func (f *Firmware) setRegister(offset int, value uint32) bool {
	switch offset {
	case regCommandQueueHigh:
		f.commandQueue = uint64(value)<<32 | uint64(uint32(f.commandQueue))
	case regCommandQueueLow:
		f.commandQueue = f.commandQueue>>32<<32 | uint64(value&^pageMask)
	case regCommandDoorbell:
		for slot := range 1 << logCommandSlots {
			if value&(1<<slot) != 0 {
				f.runSlot(slot)
			}
		}
	default:
		return false
	}
	return true
}
