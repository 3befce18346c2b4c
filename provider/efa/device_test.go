package efa_test

import (
	"errors"
	"runtime"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/mmio"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

// The simulator and a guest have the same model, so they should differ only in which adapter it is.
func TestSimulatorAgreesWithLinux(t *testing.T) {
	testenv.Guest(t)
	linux := rdmatest.Open(t, uverbs.FeatureSRD)
	fabric := uverbstest.NewFabric(uverbstest.Config{EFA: true})
	defer fabric.Close()
	simulated := must(uverbs.Open(fabric.NewAdapter().Name()))(t)
	defer simulated.Close()

	describe := func(dev *uverbs.Device) []any {
		sizes := rdmatest.NewSide(t, dev, uverbs.QPConfig{Type: uverbs.SRD, SendDepth: 5, RecvDepth: 100}).QP.Config()
		return []any{
			dev.Attr(), must(dev.Port(1))(t), must(dev.GIDs(1))(t), must(dev.PKeys(1))(t),
			[]int{sizes.SendDepth, sizes.RecvDepth, sizes.SendSGEs, sizes.RecvSGEs, sizes.MaxInline, sizes.SendCQ.Config().Depth},
		}
	}
	if diff := cmp.Diff(describe(linux), describe(simulated),
		cmpopts.IgnoreFields(uverbs.DeviceAttr{}, "NodeGUID", "VendorID", "PartID", "PageSizes", "Vectors"),
		cmpopts.IgnoreFields(uverbs.GIDEntry{}, "GID"),
	); diff != "" {
		t.Errorf("-Linux +simulator:\n%s", diff)
	}
}

func TestRefusedWithoutBarriers(t *testing.T) {
	if mmio.Supported() {
		need.NoBarriers.Skip(t)
	}
	fabric := uverbstest.NewFabric(uverbstest.Config{EFA: true})
	defer fabric.Close()
	if _, err := uverbs.Open(fabric.NewAdapter().Name()); !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), runtime.GOARCH) {
		t.Errorf("got %v", err)
	}
}
