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

const (
	conformance = "./internal/conformance/..."
	interop     = "./internal/interop"
	safety      = "./internal/safety"
	model       = "./internal/connectx"
	tool        = "./cmd/goverbs/..."
	doctor      = "./cmd/goverbs/internal/doctor/..."
	netlink     = "./netlink"
	examples    = "./examples/..."
)

func in(packages ...string) []string { return packages }

// modelProfile is what of the model's own tests a variant of it needs.
const modelProfile = "Profile|PingPong"

// The longest rows come first, so that the two guests finish together.
var matrix = []row{
	{kernel: "6.12", device: "mlx5", packages: in(conformance, interop, safety, tool, netlink, examples)},
	{kernel: "6.1", device: "mlx5", packages: in(conformance, interop, safety, tool, netlink, examples)},
	{kernel: "6.12", device: "rxe"},
	{kernel: "6.1", device: "rxe"},
	{kernel: "6.12", device: "mlx5-ib", packages: in(conformance, interop, safety, tool, netlink, examples)},
	{kernel: "6.12", device: "rxe", cpus: 2, race: true, packages: in(safety)},
	{kernel: "6.12", device: "mlx5", cpus: 2, race: true, packages: in(safety)},

	// The conformance suite on other adapters, and on none.
	{kernel: "6.12", device: "mlx5", cpus: 2, packages: in(conformance)},
	{kernel: "6.12", device: "mlx5", env: []string{"GOVERBS_CONSERVATIVE=1"}, packages: in(conformance)},
	{kernel: "6.12", device: "mlx5-realtime", packages: in(conformance)},
	{kernel: "6.1", device: "mlx5-2port", packages: in(conformance)},
	{kernel: "6.12", device: "mlx5-grh", packages: in(conformance)},
	{kernel: "6.12", device: "mlx5-nowc", packages: in(conformance)},
	{kernel: "6.12", device: "mlx5-fewuars", packages: in(conformance)},
	{kernel: "6.12", device: "mlx5-uar4k", packages: in(conformance)},
	{kernel: "6.1", device: "mlx5-noatomic", packages: in(conformance)},
	{kernel: "6.12", device: "none", packages: in(conformance), run: "NoDevice"},
	{kernel: "6.12", device: "none", packages: in(doctor)},

	// Outside software on the ConnectX model.
	{kernel: "6.1", device: "mlx5", packages: in(model)},
	{kernel: "6.12", device: "mlx5,mlx5", cpus: 2, packages: in(model)},
	{kernel: "6.12", device: "mlx5-realtime", packages: in(model), run: "Profile|Pyverbs|WallClock"},
	{kernel: "6.12", device: "mlx5-ib", packages: in(model)},
	{kernel: "6.1", device: "mlx5-2port", packages: in(model), run: "Profile|Libmlx5|PingPong|Perftest|Rebind"},
	{kernel: "6.12", device: "mlx5-grh", packages: in(model), run: modelProfile},
	{kernel: "6.12", device: "mlx5-nowc", packages: in(model), run: modelProfile},
	{kernel: "6.12", device: "mlx5-fewuars", packages: in(model), run: modelProfile},
	{kernel: "6.12", device: "mlx5-uar4k", packages: in(model), run: modelProfile},
	{kernel: "6.1", device: "mlx5-noatomic", packages: in(model), run: modelProfile},
}
