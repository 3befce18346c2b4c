package efa

import (
	"fmt"

	"github.com/goverbs/goverbs/internal/sim/efa/admin"
	"github.com/goverbs/goverbs/internal/sim/efa/engine"
	"github.com/goverbs/goverbs/internal/sim/pci"
)

// function is the PCI identity of an EFA adapter, which is of the Ethernet class.
var function = pci.Config{
	Vendor: 0x1d0f, Device: 0xefa1, Class: 0x020000,
	BARSizes: [pci.BARs]int{
		admin.RegisterBAR: admin.RegisterBARSize, admin.SendQueueBAR: admin.SendQueueBARSize, admin.DoorbellBAR: admin.DoorbellBARSize,
	},
	Vectors: admin.Vectors, TableOffset: admin.TableOffset,
}

// Attach gives a bus an adapter for each mention of [Profile], all on one fabric.
func Attach(bus *pci.Bus, profiles ...string) error {
	fabric := new(engine.Fabric)
	for unit := range profiles {
		err := bus.Plug(fmt.Sprint("EFA model ", unit), function, func(f *pci.Function, fail func(error)) pci.Device {
			adapter := admin.New(fabric, admin.Config{Unit: uint8(unit), Memory: &bus.RAM, Interrupt: f.Interrupt, Fault: fail})
			device := pci.Device{Reset: adapter.Reset, Close: adapter.Close}
			for i, r := range adapter.Ranges() {
				device.BARs[i] = r
			}
			return device
		})
		if err != nil {
			return err
		}
	}
	return nil
}
