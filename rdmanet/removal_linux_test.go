package rdmanet_test

import (
	"errors"
	"os/exec"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// rxe waits for its users to let go, which connections must do without being closed.
func TestDeviceRemoval(t *testing.T) {
	addPort(t, "doomed", "198.51.100.1/24")
	l := must(smallest.Listen("198.51.100.1:0"))(t)
	defer l.Close()
	a, b := dial(t, smallest, l.Addr().String()), accept(t, l)
	read, write := background(t, func() error { return readError(a) }), fill(t, a, b)
	check(t, background(t, exec.CommandContext(t.Context(), testenv.Program(t, "rdma"), "link", "delete", "doomed").Run)())
	wantError(t, errorOf(l.Accept()), uverbs.ErrDeviceRemoved)
	// The end that learns of it first may reset the other.
	err := errors.Join(read(), write(), writeError(b))
	if !errors.Is(err, uverbs.ErrDeviceRemoved) {
		t.Errorf("the ends report: %v", err)
	}
	check(t, b.Close())
}
