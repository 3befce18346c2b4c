//go:build linux

package safety_test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// unbinder returns a function that takes the model's driver away until the test ends.
func unbinder(t *testing.T) (unbind func()) {
	const driver = "/sys/bus/pci/drivers/mlx5_core/"
	name := testenv.Device(t)
	if !strings.HasPrefix(testenv.Guest(t), "mlx5-ib") {
		need.InfiniBand.Skip(t, "rxe cannot be taken from its users, and RoCE would come back without its addresses")
	}
	function := []byte(filepath.Base(must(os.Readlink("/sys/class/infiniband/" + name + "/device"))(t)))
	return func() {
		check(t, os.WriteFile(driver+"unbind", function, 0))
		t.Cleanup(func() {
			check(t, os.WriteFile(driver+"bind", function, 0))
			awaitActive(t, name)
		})
	}
}

// postUntilFailure keeps a queue busy, and returns the first error about it.
func postUntilFailure(s *rdmatest.Side, target uverbs.Remote) error {
	for wcs := make([]uverbs.Completion, 16); ; yield() {
		_, err := s.QP.PostSend(uverbs.SendWR{Op: uverbs.OpWrite, Local: s.MR.Slice(0, 64), Remote: target})
		if err == nil || errors.Is(err, uverbs.ErrQueueFull) {
			_, err = s.CQ.Poll(wcs)
		}
		if err != nil {
			return err
		}
	}
}

func TestDeviceRemoval(t *testing.T) {
	unbind := unbinder(t)
	warmUp(t)
	before := takeCensus(t)
	dev := rdmatest.Open(t)
	stalled, _ := newPair(t, dev, uverbs.QPConfig{})
	owned, peer := newPair(t, dev, uverbs.QPConfig{SingleOwner: true})
	idle := newSide(t, dev, uverbs.QPConfig{})
	srq, l := must(idle.PD.NewSRQ(uverbs.SRQConfig{}))(t), newLoan(t, stalled.PD)
	stalled.Recv(t, uverbs.RecvWR{Local: l.all()})
	// With a region, which the kernel may destroy first, the send could end by failing.
	stalled.Send(t, uverbs.SendWR{Op: uverbs.OpSend})
	waited := inBackground(t, func() error { return waitOne(t.Context(), idle.CQ) })
	drained := inBackground(t, func() error { return stalled.QP.Drain(t.Context()) })
	awaitSleepers(t, 1, "(*CQ).Wait")
	awaitSleepers(t, 1, "(*QP).Drain")
	posted := inBackground(t, func() error { return postUntilFailure(owned, peer.MR.Remote()) })

	unbind()
	wantError(t, waited(), uverbs.ErrDeviceRemoved)
	wantError(t, drained(), uverbs.ErrDeviceRemoved)
	wantError(t, posted(), uverbs.ErrDeviceRemoved)
	awaitEvent(t, dev, uverbs.EventDeviceFatal)
	for name, call := range everyCall(t, idle, srq) {
		if err := call(); !errors.Is(err, uverbs.ErrDeviceRemoved) {
			t.Errorf("%s: got %v, want %v", name, err, uverbs.ErrDeviceRemoved)
		}
	}
	wantBytes(t, "an off-heap region", l.Bytes(), pattern(messageSize, 1))

	check(t, stalled.QP.Close())
	check(t, l.Close())
	check(t, stalled.CQ.Close())
	check(t, dev.Close())
	wantCensus(t, before)
}

// Up to Linux 6.12, the kernel waits for the last descriptor and mapping of a
// Soft-RoCE device. The newest takes the device away.
func TestCloseLetsSoftRoCEBeDeleted(t *testing.T) {
	testenv.Guest(t)
	if !isRxe(rdmatest.Open(t)) {
		need.SoftRoCE.Skip(t)
	}
	dev := openSpare(t)
	a, b := newPair(t, dev, uverbs.QPConfig{})
	exchange(t, a, b, 1)
	deleted := inBackground(t, exec.CommandContext(t.Context(), testenv.Program(t, "rdma"), "link", "delete", spare).Run)
	eventually(t, "the deletion to begin", func() bool { return !exists(dev.Info().Node) })
	if testenv.KernelAtLeast(7, 3) {
		awaitEvent(t, dev, uverbs.EventDeviceFatal)
		wantError(t, errorOf(a.QP.Query()), uverbs.ErrDeviceRemoved)
		wantError(t, errorOf(a.QP.PostSend(uverbs.SendWR{Op: uverbs.OpSend})), uverbs.ErrDeviceRemoved)
	} else if err := errorOf(a.QP.Query()); !testenv.KernelAtLeast(6, 13) {
		check(t, err)
	}
	check(t, dev.Close())
	check(t, deleted())
}
