package all

import (
	"math"
	"slices"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
	"github.com/goverbs/goverbs/internal/ioctl"
)

func TestEveryProviderIsListedAndImported(t *testing.T) {
	for id := range ioctl.Driver(math.MaxUint8) {
		if listed, imported := slices.Contains(driver.Provided, id), driver.Lookup(id) != nil; listed != imported {
			t.Errorf("driver %d: listed is %v, and imported %v", id, listed, imported)
		}
	}
}
