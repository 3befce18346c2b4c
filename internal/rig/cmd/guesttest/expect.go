//go:build linux

package main

import (
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/rig/guest"
	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx"
)

// lacks holds the needs for which a row's tests may skip.
type lacks map[need.Need]bool

// lacks derives what a guest is without from its devices, kernel and architecture.
func (r row) lacks() lacks {
	devices := strings.Split(r.device, ",")
	var model connectx.Profile
	for _, p := range connectx.Profiles {
		if p.Name == devices[0] {
			model = p
		}
	}
	bare := r.device == testenv.NoDevice
	old := slices.Index(guest.Kernels(), r.kernel) < slices.Index(guest.Kernels(), "6.12")
	return lacks{
		need.Host:        true,
		need.NewRDMACore: strings.Contains(r.device, "efa") && !guest.HasNewRDMACore(),

		need.Device:     bare,
		need.NoDevice:   !bare,
		need.TwoDevices: len(devices) < 2,
		need.SoftRoCE:   r.device != "rxe",
		need.SoftIWARP:  r.device != "siw",
		need.ConnectX:   model.Name == "",
		need.RoCE:       model.InfiniBand || devices[0] == "efa" || devices[0] == "siw",
		need.InfiniBand: !model.InfiniBand,
		need.TwoPorts:   !model.SecondPort,
		need.TwoVectors: !model.SecondPort && r.cpus < 2,
		need.Atomics:    model.NoAtomics,
		// No device has them all. TestGuestProfile holds each to its exact features.
		need.Feature: !bare,
		need.Profile: true,

		need.OldKernel:    !old,
		need.NewKernel:    old,
		need.Linux510:     r.kernel != "5.10",
		need.NewestKernel: r.kernel != guest.Backports,
		need.Architecture: r.goarch() != guest.DefaultArch,
		need.NoBarriers:   !slices.Contains(withoutBarriers, r.goarch()),
		need.Race:         !r.race,
		need.NoRace:       r.race,
	}
}

// withoutBarriers are the tested architectures on which mmio refuses an adapter.
var withoutBarriers = []string{"386", "arm", "s390x"}

// lacks derives what a run of go test is without. Its devices are simulated ones
// of each link layer, on a machine that may have real ones too.
func (h hostRow) lacks() lacks {
	if h.device != "" {
		return row{kernel: guest.DefaultKernel, device: h.device}.lacks()
	}
	return lacks{
		need.Guest: true,
		need.Boot:  !h.boot,

		need.Device: true, need.NoDevice: true, need.TwoDevices: true, need.SoftRoCE: true,
		need.RoCE: true, need.InfiniBand: true, need.TwoPorts: true, need.Feature: true,

		need.Architecture: h.arch != "",
		need.NoBarriers:   !slices.Contains(withoutBarriers, h.arch),
		need.Race:         !h.race,
		need.NoRace:       h.race,
	}
}
