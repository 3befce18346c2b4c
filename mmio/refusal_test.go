package mmio_test

import (
	"errors"
	"runtime"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/mmio"
	_ "github.com/goverbs/goverbs/provider/mlx5"
	"github.com/goverbs/goverbs/uverbs"
)

func TestAdapterIsRefusedWithoutBarriers(t *testing.T) {
	if mmio.Supported() || !strings.HasPrefix(testenv.Guest(t), "mlx5") {
		t.Skip("needs mlx5 on an architecture without barriers")
	}
	dev, err := uverbs.Open(testenv.Device(t))
	if err == nil {
		defer dev.Close()
	}
	if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), runtime.GOARCH) {
		t.Errorf("got %v, want an unsupported operation on %s", err, runtime.GOARCH)
	}
}
