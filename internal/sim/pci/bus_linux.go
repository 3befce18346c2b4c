package pci

import (
	"fmt"
	"net"
	"sync"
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

// Bus is what the functions of one machine share. A machine takes only one.
type Bus struct {
	RAM RAM

	machine Machine
	qtest   *qtest
	devices []Device
	serving sync.WaitGroup
}

// NewBus prepares a machine for functions.
func NewBus(m Machine) (*Bus, error) {
	conn, fd, err := m.Socket()
	if err != nil {
		return nil, err
	}
	m.AddArgs(qtestArgs(fd)...)
	b := &Bus{machine: m, qtest: newQTest(conn)}
	m.OnExit(b.close)
	return b, nil
}

// Plug adds a function, whose device is made by build. Its failures, and those
// that the device passes to fail, end the guest under the given name.
func (b *Bus) Plug(name string, config Config, build func(f *Function, fail func(error)) Device) error {
	conn, fd, err := b.machine.Socket()
	if err != nil {
		return err
	}
	b.machine.AddArgs(proxyArgs(fd)...)

	fail := func(err error) { b.machine.Fail(fmt.Errorf("%s: %w", name, err)) }
	f := newFunction(config, func(address uint64, data uint32) {
		if err := b.qtest.write32(address, data); err != nil && !disconnected(err) {
			fail(err)
		}
	})
	device := build(f, fail)
	b.devices = append(b.devices, device)
	b.serving.Go(func() {
		if err := f.serve(conn, device, &b.RAM); err != nil {
			fail(err)
		}
	})
	// The machine would close the socket under serve, were this not added after it.
	b.machine.OnExit(func() error {
		b.serving.Wait()
		return nil
	})
	return nil
}

func (b *Bus) close() error {
	for _, d := range b.devices {
		d.Close()
	}
	return b.RAM.Close()
}
