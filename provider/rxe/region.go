package rxe

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/goverbs/goverbs/internal/driver"
)

// NewMR names the limit of those kernels that keep a region's pages in one array,
// which kmalloc must supply (sw/rxe/rxe_mr.c). Nothing tells them apart beforehand.
func (d *device) NewMR(config driver.MRConfig, create driver.Command) (driver.Region, error) {
	const largestArray, bytesPerPage = 4 << 20, 16
	region, err := d.Plain.NewMR(config, create)
	page := uint64(os.Getpagesize())
	if limit := largestArray / bytesPerPage * page; errors.Is(err, syscall.ENOMEM) && config.Start%page+config.Length > limit {
		err = fmt.Errorf("%w; on recent kernels, a Soft-RoCE region spans at most %d GiB, so register the memory in parts", err, limit>>30)
	}
	return region, err
}
