// Package connectx is a software ConnectX adapter that Linux's unmodified
// mlx5_core and mlx5_ib drive in a QEMU guest. See docs/connectx-model.md.
//
// This package joins the parts: engine runs the queues, and firmware answers the
// driver.
package connectx

import "github.com/goverbs/goverbs/internal/sim/connectx/firmware"

// Profile is a kind of adapter, under the name by which a guest asks for it.
type Profile struct {
	Name string
	firmware.Profile
}

// fewUARs leaves four UARs once the kernel has taken its two.
const fewUARs = 2 + 4

// Profiles lists the kinds of adapter.
var Profiles = []Profile{
	{"mlx5", firmware.Profile{}},
	{"mlx5-nowc", firmware.Profile{NoBlueFlame: true}},
	{"mlx5-fewuars", firmware.Profile{UARs: fewUARs}},
	{"mlx5-uar4k", firmware.Profile{UAR4K: true, InlineHeaders: true}},
	{"mlx5-noatomic", firmware.Profile{NoAtomics: true, NoDEVX: true}},
	{"mlx5-pciatomic", firmware.Profile{BusAtomics: true}},
	{"mlx5-realtime", firmware.Profile{RealTime: true}},
	{"mlx5-ece", firmware.Profile{ECE: true}},
	{"mlx5-ib", firmware.Profile{InfiniBand: true}},
	{"mlx5-grh", firmware.Profile{InfiniBand: true, NeedsGRH: true}},
	{"mlx5-2port", firmware.Profile{InfiniBand: true, SecondPort: true}},
}
