//go:build linux

package main

// A row is one boot of a guest, and the tests to run in it.
type row struct {
	kernel   string
	device   string   // profiles, joined by commas
	cpus     int      // one by default
	env      []string // KEY=value
	race     bool
	packages []string // patterns relative to the module; all by default
	run      string   // as for go test -run
}

var model = []string{"./internal/connectx"}

const modelProfile = "Profile|PingPong"

var matrix = []row{
	{kernel: "6.1", device: "rxe"},
	{kernel: "6.12", device: "rxe"},

	// Outside software on the ConnectX model.
	{kernel: "6.1", device: "mlx5", packages: model},
	{kernel: "6.12", device: "mlx5,mlx5", cpus: 2, packages: model},
	{kernel: "6.12", device: "mlx5-realtime", packages: model, run: "Profile|Pyverbs|WallClock"},
	{kernel: "6.12", device: "mlx5-ib", packages: model},
	{kernel: "6.1", device: "mlx5-2port", packages: model, run: "Profile|Libmlx5|PingPong|Perftest|Rebind"},
	{kernel: "6.12", device: "mlx5-grh", packages: model, run: modelProfile},
	{kernel: "6.12", device: "mlx5-nowc", packages: model, run: modelProfile},
	{kernel: "6.12", device: "mlx5-fewuars", packages: model, run: modelProfile},
	{kernel: "6.12", device: "mlx5-uar4k", packages: model, run: modelProfile},
	{kernel: "6.1", device: "mlx5-noatomic", packages: model, run: modelProfile},
}
