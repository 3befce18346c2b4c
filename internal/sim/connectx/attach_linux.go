package connectx

import (
	"fmt"
	"slices"

	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
	"github.com/goverbs/goverbs/internal/sim/connectx/firmware"
	"github.com/goverbs/goverbs/internal/sim/pci"
)

// The PCI identity of a ConnectX-5.
const (
	vendorID        = 0x15b3
	deviceID        = 0x1017
	classEthernet   = 0x020000
	classInfiniBand = 0x020700
)

// Attach gives a bus one adapter of each named profile, all on one fabric.
func Attach(bus *pci.Bus, profiles ...string) error {
	fabric := new(engine.Fabric)
	for unit, name := range profiles {
		i := slices.IndexFunc(Profiles, func(p Profile) bool { return p.Name == name })
		if i < 0 {
			return fmt.Errorf("no ConnectX profile named %q", name)
		}
		if err := plug(bus, fabric, unit, Profiles[i]); err != nil {
			return err
		}
	}
	return nil
}

func plug(bus *pci.Bus, fabric *engine.Fabric, unit int, p Profile) error {
	config := pci.Config{
		Vendor: vendorID, Device: deviceID, Class: classEthernet,
		BARSizes: [pci.BARs]int{firmware.BARSize}, Vectors: firmware.Vectors, TableOffset: firmware.TableOffset,
	}
	if p.InfiniBand {
		config.Class = classInfiniBand
	}
	name := fmt.Sprintf("ConnectX model %d (%s)", unit, p.Name)
	return bus.Plug(name, config, func(f *pci.Function, fail func(error)) pci.Device {
		adapter := firmware.New(fabric, firmware.Config{
			Profile: p.Profile, Unit: uint8(unit), Memory: &bus.RAM, Interrupt: f.Interrupt, Fault: fail,
		})
		return pci.Device{BARs: [pci.BARs]pci.BAR{adapter}, Reset: adapter.Reset, Close: adapter.Close}
	})
}
