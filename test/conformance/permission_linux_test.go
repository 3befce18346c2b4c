package conformance

import (
	"io/fs"
	"os"
	"runtime"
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
