package noprovider

import (
	"errors"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

func TestOpenNamesTheImport(t *testing.T) {
	name := testenv.Device(t)
	devices, err := uverbs.Devices()
	if err != nil {
		t.Fatal(err)
	}
	for _, device := range devices {
		if device.Name != name {
			continue
		}
		want := `import _ "github.com/goverbs/goverbs/provider/` + device.Driver.String() + `"`
		if _, err := uverbs.Open(name); !errors.Is(err, uverbs.ErrNoProvider) || !strings.Contains(err.Error(), want) {
			t.Errorf("got error %v, want ErrNoProvider with %s", err, want)
		}
		return
	}
	t.Errorf("%s is not among %v", name, devices)
}
