package container

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

const spareAddress = "203.0.113.1"

// addSpare adds a Soft-RoCE device, which the kernel lists after the guest's own.
// Its interface has the same name.
func addSpare(t *testing.T) uverbs.DeviceInfo {
	t.Helper()
	if !testenv.KernelAtLeast(5, 16) {
		need.NewKernel.Skip(t, "its Soft-RoCE is too old")
	}
	if !isSoftRoCE(t) {
		shell(t, "modprobe -q crc32_generic || true; modprobe rdma_rxe; modprobe dummy numdummies=0")
	}
	shell(t, "ip link add spare up type dummy; ip address add "+spareAddress+"/24 dev spare; rdma link add spare type rxe netdev spare")
	t.Cleanup(func() { shell(t, "rdma link delete spare; ip link delete spare") })
	dev := rdmatest.Must(uverbs.Open("spare"))(t)
	defer dev.Close()
	awaitGID(t, dev, spareAddress)
	return dev.Info()
}

func TestTwoDevices(t *testing.T) {
	testenv.Guest(t)
	first, second := rdmatest.Open(t).Info(), addSpare(t)

	t.Run("one node", func(t *testing.T) {
		c := withNodes(node{host: second.Node})
		c.run(t, "goverbs", "devices").succeeds(t, first.Name, "pass the device node in", spareAddress)
		c.transfers(t, second.Name)
		c.run(t, "hello", "-d", first.Name).fails(t, first.Name, first.Node+": no such file", "pass the device node in")
	})

	t.Run("renamed", func(t *testing.T) {
		withNodes(node{host: first.Node, path: nodeDir + "/adapter"}).transfers(t, first.Name)
	})

	t.Run("renumbered", func(t *testing.T) {
		c := withNodes(node{host: second.Node, path: first.Node})
		c.transfers(t, second.Name)
		// The usual cure for a wrong node, to replace it, would cost the device that works.
		c.run(t, "goverbs", "doctor", "--timeout=1m").succeeds(t,
			first.Node+": not the character device", "pass the device node in fix: sudo docker run --device "+first.Node, "RDMA works on spare/1.")
	})

	t.Run("an address on one", func(t *testing.T) {
		network := newNetwork(t, "pod")
		opens := func(want string) {
			t.Helper()
			var dev *uverbs.Device
			rdmatest.Check(t, within(network, func() (err error) {
				dev, err = uverbs.Open("")
				return err
			}))
			rdmatest.Check(t, dev.Close())
			if dev.Name() != want {
				t.Errorf("opened %s, want %s", dev.Name(), want)
			}
		}
		opens(first.Name)
		spare := rdmatest.Must(uverbs.Open(second.Name))(t)
		defer spare.Close()
		addMacvlan(t, spare, awaitGID(t, spare, spareAddress).Interface, "pod")
		opens(second.Name)
	})

	// In these two, the first device's missing node is not what went wrong.
	t.Run("forbidden", func(t *testing.T) {
		withNodes(node{host: second.Node, mode: 0o600}).simulates(t, second.Node+": permission denied", "read and write access")
	})
	t.Run("down", func(t *testing.T) {
		shell(t, "ip link set spare down")
		withNodes(node{host: second.Node}).run(t, "goverbs", "selftest").fails(t, "has an active port; there is spare")
	})
}

// A node that is mounted into a container is there, but the runtime has not allowed it.
func TestDeviceCgroup(t *testing.T) {
	c, info, root := withAllNodes(t), rdmatest.Open(t).Info(), t.TempDir()
	rdmatest.Check(t, unix.Mount("none", root, "cgroup", 0, "devices"))
	t.Cleanup(func() { rdmatest.Check(t, unix.Unmount(root, 0)) })
	c.cgroup = root + "/container"
	rdmatest.Check(t, os.Mkdir(c.cgroup, 0o755))
	defer eventually(t, "the cgroup to empty", func() bool { return os.Remove(c.cgroup) == nil })
	rdmatest.Check(t, os.WriteFile(c.cgroup+"/devices.deny", []byte("a"), 0))
	c.run(t, "goverbs", "doctor", "-d", info.Name).fails(t,
		info.Node+": operation not permitted; a device cgroup forbids it", "docker run --device "+info.Node)
}
