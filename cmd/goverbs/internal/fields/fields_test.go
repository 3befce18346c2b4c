package fields

import (
	"context"
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
)

func TestListsInCells(t *testing.T) {
	var out strings.Builder
	err := Print(&out, listing.Format{}, []Row{{Of("lqpn", []netlink.QPN{263, 264})}, {Of("lqpn", []string{"1-3", "5"})}})
	if want := "LQPN\n263,264\n1-3,5\n"; out.String() != want || err != nil {
		t.Errorf("got %q and %v, want %q", out.String(), err, want)
	}
}

func TestVanishedDeviceIsSkippedUnlessNamed(t *testing.T) {
	vanished := func(ctx context.Context, conn *netlink.Conn, _ netlink.Device) ([]Row, error) {
		const absent = 1 << 30
		_, err := conn.Summary(ctx, absent)
		return []Row{{Of("qp", 0)}}, err
	}
	for name, want := range map[string]error{"": nil, testenv.Device(t): syscall.ENODEV} {
		var out strings.Builder
		if err := (&Selection{Device: name}).List(t.Context(), &out, vanished); !errors.Is(err, want) || out.Len() > 0 {
			t.Errorf("-d %q: got %q and %v, want %v", name, out.String(), err, want)
		}
	}
}
