package conformance

import (
	"io/fs"
	"os"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestNoPermission(t *testing.T) {
	const nobody = 65534
	testenv.Guest(t)
	info := rdmatest.Open(t).Info()
	mode := rdmatest.Must(os.Stat(info.Node))(t).Mode()
	rdmatest.Check(t, os.Chmod(info.Node, 0o600))
	defer func() { rdmatest.Check(t, os.Chmod(info.Node, mode)) }()

	// The change concerns this thread alone, and ends root's right to open any file.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	rdmatest.Check(t, unix.Setfsuid(nobody))
	defer func() { rdmatest.Check(t, unix.Setfsuid(0)) }()
	expectError(t, errorOf(uverbs.Open(info.Name)), fs.ErrPermission, info.Node, "read and write access")
}

func TestRawPacketsNameTheirCapability(t *testing.T) {
	testenv.Guest(t)
	s := rdmatest.NewSide(t, rdmatest.Open(t, uverbs.FeatureRawPacket), uverbs.QPConfig{Type: uverbs.RawPacket})

	// The change concerns this thread alone.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var before [2]unix.CapUserData
	rdmatest.Check(t, unix.Capget(&header, &before[0]))
	without := before
	without[0].Effective &^= 1<<unix.CAP_NET_RAW | 1<<unix.CAP_IPC_LOCK
	rdmatest.Check(t, unix.Capset(&header, &without[0]))
	defer func() { rdmatest.Check(t, unix.Capset(&header, &before[0])) }()
	for _, err := range []error{errorOf(s.PD.NewQP(s.QP.Config())), errorOf(s.QP.NewFlow(uverbs.FlowRule{}))} {
		expectError(t, err, fs.ErrPermission, "CAP_NET_RAW")
		equal(t, "whether it blames locked memory", strings.Contains(err.Error(), "locked"), false)
	}
}
