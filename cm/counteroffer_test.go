package cm

import (
	"testing"

	"github.com/goverbs/goverbs/uverbs"
)

// The text is what earlier releases send.
func TestCounterOffer(t *testing.T) {
	for text, want := range map[string]uverbs.MTU{
		"goverbs: path MTU 2048 is above this end's 512;\x00\x00": 512,
		"goverbs: path MTU 2048 is above this end's 2048;":        0,
		"goverbs: path MTU 2048 is above this end's 4096;":        0,
		"goverbs: path MTU 2048 is above this end's 1000;":        0,
		"goverbs: path MTU 2048 is above this end's -256;":        0,
		"busy": 0,
	} {
		if got := counterOffer(2048, &RejectError{Reason: RejectByPeer, PrivateData: []byte(text)}); got != want {
			t.Errorf("%q: got %d, want %d", text, got, want)
		}
	}
	// IB_CM_REJ_INVALID_MTU of include/rdma/ib_cm.h.
	for asked, want := range map[uverbs.MTU]uverbs.MTU{4096: 2048, 256: 0} {
		if got := counterOffer(asked, &RejectError{Reason: 26}); got != want {
			t.Errorf("after %d: got %d, want %d", asked, got, want)
		}
	}
}
