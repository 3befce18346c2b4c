package uverbs

import (
	"errors"
	"fmt"
	"io/fs"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/netlink"
)

// The guests' sysfs is held to netlink in test/container. These are the devices that no guest has.
func TestSysfsDevices(t *testing.T) {
	tree := fstest.MapFS{}
	text := func(name, value string) { tree[name] = &fstest.MapFile{Data: []byte(value + "\n")} }
	for _, d := range []struct{ name, node, busDriver, nodeType, parent, port string }{
		{"subfunction", "uverbs10", "mlx5_core.sf", "1: CA", "", "1"},
		{"soft", "uverbs2", "mlx5_core", "1: CA", "eth0", "1"},
		{"iwarp", "uverbs3", "mlx5_core", "4: RNIC", "", "1"},
		{"mlx5_0", "uverbs4", "bnxt_en", "1: CA", "", "1"},
		{"switch", "", "", "2: switch", "", "0"},
	} {
		dir := deviceClass + "/" + d.name
		text(dir+"/node_type", d.nodeType)
		text(dir+"/ports/"+d.port+"/state", "4: ACTIVE")
		if d.parent != "" {
			text(dir+"/parent", d.parent)
		}
		if d.node != "" {
			tree[dir+"/device/driver"] = &fstest.MapFile{Mode: fs.ModeSymlink, Data: []byte("../../bus/drivers/" + d.busDriver)}
			text(nodeClass+"/"+d.node+"/ibdev", d.name)
			text(nodeClass+"/"+d.node+"/dev", "231:192")
			text(nodeClass+"/"+d.node+"/abi_version", "1")
		}
	}
	text(nodeClass+"/abi_version", "6")
	delete(tree, nodeClass+"/uverbs3/dev")

	devices, err := sysfs{tree}.devices()
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, d := range devices {
		got = append(got, fmt.Sprintf("%s: %v, %d ports, node %t", d.Name, d.Driver, d.Ports, d.err == nil))
	}
	want := []string{
		"switch: unknown, 0 ports, node false", "soft: rxe, 1 ports, node true", "iwarp: unknown, 1 ports, node false",
		"mlx5_0: unknown, 1 ports, node true", "subfunction: mlx5, 1 ports, node true",
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
	if driver := (sysfs{tree}).driver("iwarp"); driver != 0 {
		t.Errorf("Soft-iWARP on a ConnectX has the driver %v", driver)
	}
	if _, err := (sysfs{fstest.MapFS{"class/net/lo/mtu": {}}}).devices(); !errors.Is(err, netlink.ErrNoRDMA) {
		t.Errorf("a kernel without RDMA gave %v", err)
	}
}
