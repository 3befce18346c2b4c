package rdmanet

import (
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

// The times are those of docs/rdmanet.md.
func TestWhichHandshakeHasStalled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var u unconfirmed
		var ends []func(bool)
		var dropped []int
		local, elsewhere := netip.MustParseAddrPort("192.0.2.9:7471"), netip.MustParseAddrPort("192.0.2.8:7471")
		ownDials.add(elsewhere, 1000)
		defer ownDials.add(elsewhere, -1000)
		add := func(host string) {
			index := len(ends)
			ends = append(ends, u.add(t.Context(), netip.MustParseAddr(host), local, func() { dropped = append(dropped, index) }))
		}
		wantDropAfter := func(wait time.Duration, index int) {
			t.Helper()
			time.Sleep(wait - time.Nanosecond)
			u.dropStalled()
			early := len(dropped)
			time.Sleep(time.Nanosecond)
			u.dropStalled()
			if early > 0 || !slices.Equal(dropped, []int{index}) {
				t.Fatalf("dropped %v, %d of them early; want %d after %v", dropped, early, index, wait)
			}
			ends[index](false)
			dropped = nil
		}
		add("192.0.2.1")
		add("192.0.2.2")
		time.Sleep(time.Second)
		// While handshakes are being confirmed, none has stalled.
		ends[1](true)
		wantDropAfter(2*time.Second, 0)
		add("192.0.2.1")
		wantDropAfter(250*time.Millisecond, 2)
		add("192.0.2.2")
		wantDropAfter(2*time.Second, 3)
		ownDials.add(local, 100)
		defer ownDials.add(local, -100)
		add("192.0.2.3")
		wantDropAfter(7*time.Second, 4)
	})
}
