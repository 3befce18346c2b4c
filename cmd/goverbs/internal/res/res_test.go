package res

import (
	"encoding/json"
	"testing"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/fields"
	"github.com/goverbs/goverbs/netlink"
)

func TestDriverFields(t *testing.T) {
	for value, want := range map[string]string{
		"18446744073709551615": `18446744073709551615`, "-2": `-2`, "0xff": `"0xff"`, "implicit": `"implicit"`,
	} {
		got, err := json.Marshal(fields.Row{driverField(netlink.Detail{Name: "x", Value: value})})
		if string(got) != `{"drv_x":`+want+`}` || err != nil {
			t.Errorf("%s: got %s and %v, want %s", value, got, err, want)
		}
	}
}
