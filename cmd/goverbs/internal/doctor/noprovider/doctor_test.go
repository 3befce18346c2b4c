package noprovider

import (
	"regexp"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/doctor"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

func TestNoProvider(t *testing.T) {
	device := testenv.Device(t)
	var out strings.Builder
	status := cli.Run(t.Context(), cli.Console{Out: &out, Err: &out}, []cli.Command{doctor.Command}, []string{"doctor", "-d", device})
	want := regexp.MustCompile(`(?s)problem +` + regexp.QuoteMeta(device) + ` +provider +goverbs has no provider for \w+;.*rdma link add (rxe\d+) `)
	if m := want.FindStringSubmatch(out.String()); status != cli.ExitFailure || m == nil || m[1] == device {
		t.Errorf("status %d, want a failure, and a device of another name suggested:\n%s", status, &out)
	}
}
