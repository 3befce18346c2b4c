package mlx5

import (
	"fmt"
	"os"

	"github.com/goverbs/goverbs/internal/driver"
)

// oldKernel is one that has no command for dma-bufs.
var oldKernel = driver.KernelBefore("5.12")

// NewMR refuses a region whose bytes an old kernel might misplace. That joins
// contiguous pages into larger ones as far as the address allows, and forgets that
// the adapter will index them by the IOVA (mlx5_ib_cont_pages in hw/mlx5/mem.c).
func (d *device) NewMR(config driver.MRConfig, create driver.Command) (driver.Region, error) {
	page := uint64(os.Getpagesize())
	first, pages := config.Start/page, (config.Start%page+config.Length+page-1)/page
	widest := uint64(driver.CeilPow2(int(pages)))
	if d.oldKernel && config.IOVA != config.Start && config.IOVA/page%min(first&-first, widest) != 0 {
		return driver.Region{}, fmt.Errorf("%w; choose an IOVA whose page starts at a multiple of %d",
			oldKernel.Lacks("regions whose IOVA is less aligned than their address"), widest*page)
	}
	region, err := d.Plain.NewMR(config, create)
	if err == nil {
		d.scatterers.addRegion(region.LKey, config.Start-config.IOVA)
	}
	return region, err
}
