package container

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// TestEmptyRoot proves that a container has as little as the other tests suppose,
// and that whatever cannot work there says why.
func TestEmptyRoot(t *testing.T) {
	testenv.Guest(t)
	dev := rdmatest.Open(t)
	if !inside() {
		withNodes(node{host: dev.Info().Node}).rerun(t)
		return
	}

	t.Run("files", func(t *testing.T) {
		var paths []string
		rdmatest.Check(t, filepath.WalkDir("/", func(path string, _ fs.DirEntry, err error) error {
			paths = append(paths, path)
			return err
		}))
		if diff := cmp.Diff([]string{"/", entrypoint, "/dev", nodeDir, dev.Info().Node}, paths); diff != "" {
			t.Error(diff)
		}
		refused(t, os.Mkdir("/tmp", 0o777), syscall.EROFS)
	})

	t.Run("privileges", func(t *testing.T) {
		type privileges struct {
			UIDs, GIDs   [3]int
			Groups       int
			Capabilities [2]unix.CapUserData
			Locked       unix.Rlimit
		}
		got := privileges{Groups: len(rdmatest.Must(os.Getgroups())(t))}
		got.UIDs[0], got.UIDs[1], got.UIDs[2] = unix.Getresuid()
		got.GIDs[0], got.GIDs[1], got.GIDs[2] = unix.Getresgid()
		rdmatest.Check(t, unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &got.Capabilities[0]))
		rdmatest.Check(t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &got.Locked))
		ids := [3]int{nobody, nobody, nobody}
		if diff := cmp.Diff(privileges{UIDs: ids, GIDs: ids, Locked: unix.Rlimit{Cur: lockedMemory, Max: lockedMemory}}, got); diff != "" {
			t.Error(diff)
		}
	})

	t.Run("locked memory", func(t *testing.T) {
		pd := rdmatest.Must(dev.NewPD())(t)
		refused(t, errorOf(pd.Alloc(2*lockedMemory, uverbs.LocalWrite)), syscall.ENOMEM, fmt.Sprintf("limit of %d bytes; raise", lockedMemory))
	})

	t.Run("sysfs", func(t *testing.T) {
		refused(t, errorOf(dev.PKeys(1)), fs.ErrNotExist, dev.Name(), "mount /sys")
		refused(t, errorOf(netlink.TrafficCounters(dev.Name(), 1)), errors.ErrUnsupported, "sysfs")
	})
}

func TestHello(t *testing.T) { withAllNodes(t).transfers(t, testenv.Device(t)) }

func TestTool(t *testing.T) {
	c, info := withAllNodes(t), rdmatest.Open(t).Info()
	c.run(t, "goverbs", "devices").succeeds(t, info.Name, testenv.Addr(t).String(), "Without /sys/class/infiniband")
	c.run(t, "goverbs", "stat").succeeds(t, "Without /sys/class/infiniband")
	c.run(t, "goverbs", "res", "qp").succeeds(t, info.Name, "Without /proc/self")
	c.run(t, "goverbs", "doctor", "--timeout=1m").succeeds(t,
		"without /sys", cmNode+" opens", "memlock a process can register only 1024 KiB", "RDMA works on "+info.Name+"/1")

	var system unix.Utsname
	rdmatest.Check(t, unix.Uname(&system))
	c.run(t, "goverbs", "selftest", "-q", "2", "-s", "4096", "-n", "5", "--json").succeeds(t,
		`"passed": true`, unix.ByteSliceToString(system.Release[:]))
}
