package fields

import (
	"net/netip"
	"strings"
	"testing"
)

func TestFilters(t *testing.T) {
	row := Row{
		If(false, "port", 0), Of("lqpn", []string{"17-19", "30"}), Of("rkey", "0x20b"), Of("state", "RTS"), Of("pid", 12), Of("tgid", 10),
		Of("src-addr", netip.MustParseAddrPort("[fd00::1]:7471")), If(false, "dst-addr", ""), Of("drv_x", -2),
	}
	for args, want := range map[string]bool{
		"lqpn 18": true, "lqpn 20-29": false, "lqpn 1,030": true, "lqpn 25-": true, "lqpn 31-": false,
		"rkey 523": true, "rkey 0x20b": true, "state init,rts": true, "state RT": false, "state RTS lqpn 1": false,
		"pid 10": true, "pid 12": true, "pid 11": false, "tgid 12": false, "drv_x -2": true, "drv_y 0": false,
		"src-addr fd00::1": true, "src-addr [fd00::1]:7471": true, "src-port 7471": true, "src-port 1": false, "dst-port 0-": false,
		"link rxe0/-": true, "port 0": false, "link": true,
	} {
		var s Selection
		if err := s.Filter(strings.Fields(args), row); err != nil || s.Keeps(row) != want {
			t.Errorf("%s: %v, want %t", args, err, want)
		}
	}
}
