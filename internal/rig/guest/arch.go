//go:build linux

package guest

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// A platform is a kind of machine that QEMU emulates and Debian has a kernel for.
type platform struct {
	goarch, debian string
	// flavor matches the end of the names of its kernel packages.
	flavor string
	// kernel is the newest series that Debian 12 has for it.
	kernel            string
	qemu, qemuPackage string
	machine, cpu      string
	console           string
	// bus ends the names of QEMU's virtio devices.
	bus string
}

var (
	amd64 = &platform{
		goarch: "amd64", debian: "amd64", flavor: "amd64", kernel: DefaultKernel,
		qemu: "qemu-system-x86_64", qemuPackage: "qemu-system-x86",
		// Devices in other processes need PCI.
		machine: "microvm,pcie=on,rtc=on", cpu: "max,la57=off", console: "ttyS0", bus: "pci",
	}
	arm64 = &platform{
		goarch: "arm64", debian: "arm64", flavor: "arm64", kernel: DefaultKernel,
		qemu: "qemu-system-aarch64", qemuPackage: "qemu-system-arm",
		// This processor runs 32-bit programs too, and has no pointer
		// authentication, which is slow to emulate.
		machine: "virt", cpu: "neoverse-n1", console: "ttyAMA0", bus: "pci",
	}
	ppc64le = &platform{
		goarch: "ppc64le", debian: "ppc64el", flavor: "powerpc64le(-64k)?", kernel: DefaultKernel,
		qemu: "qemu-system-ppc64", qemuPackage: "qemu-system-ppc",
		// QEMU's own stand-in for Open Firmware spares seconds of booting.
		machine: "pseries,x-vof=on,cap-cfpc=broken,cap-sbbc=broken,cap-ibs=broken,cap-ccf-assist=off",
		cpu:     "power9", console: "hvc0", bus: "pci",
	}
	s390x = &platform{
		goarch: "s390x", debian: "s390x", flavor: "s390x", kernel: "6.1",
		qemu: "qemu-system-s390x", qemuPackage: "qemu-system-misc",
		machine: "s390-ccw-virtio", cpu: "qemu", console: "ttysclp0", bus: "ccw",
	}
)

// platforms has the machine that runs each GOARCH's programs.
var platforms = map[string]*platform{
	"amd64": amd64, "386": amd64, "arm64": arm64, "arm": arm64, "ppc64le": ppc64le, "s390x": s390x,
}

// Archs returns the values that [Config.Arch] may have.
func Archs() []string { return slices.Sorted(maps.Keys(platforms)) }

func platformOf(goarch string) (*platform, error) {
	if p := platforms[goarch]; p != nil {
		return p, nil
	}
	return nil, fmt.Errorf("unknown architecture %q: want one of %s", goarch, strings.Join(Archs(), ", "))
}

// foreign reports whether the machine cannot run the host's programs.
func (p *platform) foreign() bool { return p != amd64 }

// cacheName returns the name of an architecture's own copy of a cached thing.
func cacheName(thing, goarch string) string {
	if goarch == DefaultArch {
		return thing
	}
	return thing + "-" + goarch
}
