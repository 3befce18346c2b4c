package connectx

import (
	"fmt"
	"net"
	"slices"
	"sync"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/firmware"
	"github.com/goverbs/goverbs/internal/sim/connectx/pci"
)

// The PCI identity of a ConnectX-5.
const (
	vendorID        = 0x15b3
	deviceID        = 0x1017
	classEthernet   = 0x020000
	classInfiniBand = 0x020700
)

// Machine is a QEMU process that is about to start. It must be a microvm with
// PCI and shared memory, whose CPUs all run on one thread.
type Machine interface {
	AddArgs(args ...string)
	// Socket returns one end of a socket, and the other's descriptor in QEMU.
	Socket() (*net.UnixConn, int, error)
	// Fail ends the guest and fails its run.
	Fail(error)
	// OnExit has a function called once QEMU has gone, last added first.
	OnExit(func() error)
}

// Attach gives a machine one adapter of each named profile, all on one fabric.
func Attach(m Machine, profiles ...string) error {
	conn, fd, err := m.Socket()
	if err != nil {
		return err
	}
	m.AddArgs(pci.QTestArgs(fd)...)
	h := &host{machine: m, qtest: pci.NewQTest(conn)}
	defer m.OnExit(h.close)
	for _, name := range profiles {
		i := slices.IndexFunc(Profiles, func(p Profile) bool { return p.Name == name })
		if i < 0 {
			return fmt.Errorf("no ConnectX profile named %q", name)
		}
		if err := h.add(Profiles[i]); err != nil {
			return err
		}
	}
	return nil
}

// host is what the adapters of one machine share.
type host struct {
	machine  Machine
	qtest    *pci.QTest
	ram      pci.RAM
	fabric   engine.Fabric
	adapters []*firmware.Firmware
	serving  sync.WaitGroup
}

func (h *host) add(p Profile) error {
	conn, fd, err := h.machine.Socket()
	if err != nil {
		return err
	}
	h.machine.AddArgs(pci.ProxyArgs(fd)...)

	unit := len(h.adapters)
	fail := func(err error) { h.machine.Fail(fmt.Errorf("ConnectX model %d (%s): %w", unit, p.Name, err)) }
	config := pci.Config{
		Vendor: vendorID, Device: deviceID, Class: classEthernet,
		BARSize: firmware.BARSize, Vectors: firmware.Vectors, TableOffset: firmware.TableOffset,
		Signal: func(address uint64, data uint32) {
			if err := h.qtest.Write32(address, data); err != nil && !pci.Disconnected(err) {
				fail(err)
			}
		},
	}
	if p.InfiniBand {
		config.Class = classInfiniBand
	}
	function := pci.NewFunction(config)
	adapter := firmware.New(&h.fabric, firmware.Config{
		Profile: p.Profile, Unit: uint8(unit), Memory: &h.ram, Interrupt: function.Interrupt, Fault: fail,
	})
	h.adapters = append(h.adapters, adapter)
	h.serving.Go(func() {
		if err := function.Serve(conn, adapter, &h.ram); err != nil {
			fail(err)
		}
	})
	return nil
}

func (h *host) close() error {
	h.serving.Wait()
	for _, adapter := range h.adapters {
		adapter.Close()
	}
	return h.ram.Close()
}
