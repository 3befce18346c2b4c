package mmio_test

import (
	"errors"
	"runtime"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/mmio"
	_ "github.com/goverbs/goverbs/provider/mlx5"
	"github.com/goverbs/goverbs/uverbs"
)

func TestAdapterIsRefusedWithoutBarriers(t *testing.T) {
	if mmio.Supported() {
		need.NoBarriers.Skip(t)
	}
	if !strings.HasPrefix(testenv.Guest(t), "mlx5") {
		need.ConnectX.Skip(t)
	}
	dev, err := uverbs.Open(testenv.Device(t))
	if err == nil {
		defer dev.Close()
	}
	if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), runtime.GOARCH) {
		t.Errorf("got %v, want an unsupported operation on %s", err, runtime.GOARCH)
	}
}
