//go:build linux

package guest

import (
	"github.com/goverbs/goverbs/internal/rig/guest/control"
	"github.com/goverbs/goverbs/internal/sim/connectx"
)

var connectxDriver = &Driver{
	Prefix: "mlx5_",
	// Profile 0 spares the thousands of memory keys that the default makes in advance.
	Modules: []control.Module{{Name: "mlx5_core", Options: "prof_sel=0"}, {Name: "mlx5_ib"}},
	Attach:  connectx.Attach,
}

// connectxDevices are the profiles backed by the ConnectX model.
var connectxDevices = func() (devices []Device) {
	for _, p := range connectx.Profiles {
		d := Device{Name: p.Name, Driver: connectxDriver, Link: control.RoCE}
		if p.InfiniBand {
			d.Link = control.InfiniBand
		}
		devices = append(devices, d)
	}
	return devices
}()
