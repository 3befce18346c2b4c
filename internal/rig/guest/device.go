//go:build linux

package guest

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/pci"
)

// A Device is a profile: one kind of RDMA device that a guest can be given.
type Device struct {
	Name   string
	Driver *Driver
	Link   control.Link
}

// A Driver is what the devices of one family have in common.
type Driver struct {
	// Prefix and a number from 0 make the kernel's name for each device.
	Prefix string
	// Modules are loaded in order, each after those it depends on.
	Modules []control.Module
	// Attach, if set, adds the adapters to a machine that is about to start. It
	// is called once, with all the guest's adapters of this driver. The kernel
	// numbers them in the order in which they are added.
	Attach func(bus *pci.Bus, profiles ...string) error
	// WantsNewRDMACore tells the guest's commands where [newRDMACore] is.
	WantsNewRDMACore bool
}

var rxeDriver = &Driver{
	Prefix: "rxe",
	// An older rdma_rxe asks the crypto API for crc32 without depending on it.
	Modules: []control.Module{{Name: "dummy", Options: "numdummies=0"}, {Name: "crc32_generic", Optional: true}, {Name: "rdma_rxe"}},
}

var siwDriver = &Driver{
	Prefix: "siw",
	// siw asks the crypto API for crc32c without depending on it.
	Modules: []control.Module{{Name: "dummy", Options: "numdummies=0"}, {Name: "crc32c_generic", Optional: true}, {Name: "siw"}},
}

var softDevices = []Device{
	{Name: "rxe", Driver: rxeDriver, Link: control.SoftDummy},
	{Name: "siw", Driver: siwDriver, Link: control.SoftIWARP},
}

func devices() []Device {
	return slices.Concat(softDevices, connectxDevices, []Device{efaDevice})
}

// Profiles returns the names that [Config.Devices] may hold.
func Profiles() []string {
	names := []string{testenv.NoDevice}
	for _, d := range devices() {
		names = append(names, d.Name)
	}
	return names
}

// maxAdapters keeps the addresses of two joined guests apart.
const maxAdapters = 8

// hardware is the RDMA devices of one guest.
type hardware struct {
	adapters []control.Adapter
	drivers  []*Driver // of each adapter
}

// planHardware names and addresses the devices. The first has host number first.
func planHardware(profiles []string, first int) (hardware, error) {
	var hw hardware
	if slices.Equal(profiles, []string{testenv.NoDevice}) {
		return hw, nil
	}
	if len(profiles) > maxAdapters {
		return hw, fmt.Errorf("%d devices: a guest takes at most %d", len(profiles), maxAdapters)
	}
	known := devices()
	count := map[string]int{}
	for n, name := range profiles {
		i := slices.IndexFunc(known, func(d Device) bool { return d.Name == name })
		if i < 0 {
			return hw, fmt.Errorf("cannot add device %q: want %s alone, or any of %s",
				name, testenv.NoDevice, strings.Join(Profiles()[1:], ", "))
		}
		d := known[i]
		a := control.Adapter{Profile: name, Name: d.Driver.Prefix + strconv.Itoa(count[d.Driver.Prefix]), Link: d.Link}
		count[d.Driver.Prefix]++
		if d.Link != control.NoInterface {
			a.Addrs = addresses(first + n)
		}
		hw.adapters = append(hw.adapters, a)
		hw.drivers = append(hw.drivers, d.Driver)
	}
	return hw, nil
}

// addresses returns a host's place in a documentation network (RFC 5737) and
// in a unique local one (RFC 4193).
func addresses(host int) []netip.Prefix {
	return []netip.Prefix{
		netip.MustParsePrefix(fmt.Sprintf("192.0.2.%d/24", host)),
		netip.MustParsePrefix(fmt.Sprintf("fd00:4791::%d/64", host)),
	}
}

func (hw hardware) modules() []control.Module {
	modules := []control.Module{{Name: "ib_uverbs"}}
	for _, d := range hw.drivers {
		modules = append(modules, d.Modules...)
	}
	if slices.ContainsFunc(hw.adapters, func(a control.Adapter) bool { return a.Link == control.InfiniBand }) {
		modules = append(modules, control.Module{Name: "ib_ipoib"})
	}
	if len(hw.adapters) > 0 {
		modules = append(modules, control.Module{Name: "rdma_ucm"})
	}
	return modules
}

func (hw hardware) attaches() bool {
	return slices.ContainsFunc(hw.drivers, func(d *Driver) bool { return d.Attach != nil })
}

func (hw hardware) attach(m *Machine) error {
	if !hw.attaches() {
		return nil
	}
	bus, err := pci.NewBus(m)
	if err != nil {
		return err
	}
	for i, d := range hw.drivers {
		if d.Attach == nil || slices.Index(hw.drivers, d) != i {
			continue
		}
		var profiles []string
		for j, a := range hw.adapters {
			if hw.drivers[j] == d {
				profiles = append(profiles, a.Profile)
			}
		}
		if err := d.Attach(bus, profiles...); err != nil {
			return fmt.Errorf("attach %s: %w", profiles[0], err)
		}
	}
	return nil
}

// environ describes the adapters to tests. The first has the plain variables,
// and the second those that end in 2, and so on.
func (hw hardware) environ() ([]string, error) {
	var env []string
	if slices.ContainsFunc(hw.drivers, func(d *Driver) bool { return d.WantsNewRDMACore }) {
		prefix, err := newRDMACore()
		if err != nil {
			return nil, fmt.Errorf("find a newer rdma-core: %w", err)
		}
		env = append(env, testenv.RDMACoreVar+"="+prefix)
	}
	for i, a := range hw.adapters {
		var suffix string
		if i > 0 {
			suffix = strconv.Itoa(i + 1)
		}
		env = append(env, testenv.DeviceVar+suffix+"="+a.Name)
		if len(a.Addrs) > 0 {
			env = append(env, testenv.AddrVar+suffix+"="+a.Addrs[0].Addr().String())
		}
	}
	return env, nil
}
