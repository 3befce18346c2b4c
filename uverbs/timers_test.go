package uverbs

import (
	"testing"
	"time"
)

func TestRNRTimer(t *testing.T) {
	// Microseconds by code, as ibv_modify_qp's users know them and sw/rxe/rxe_comp.c lists them.
	for code, micros := range []int{
		655360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920,
		2560, 3840, 5120, 7680, 10240, 15360, 20480, 30720, 40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520,
	} {
		want := time.Duration(micros) * time.Microsecond
		if got := decodeRNRTimer(uint8(code)); got != want {
			t.Errorf("code %d is %v, want %v", code, got, want)
		}
		for _, asked := range []time.Duration{want, want - 1} {
			if got, err := encodeRNRTimer(asked); int(got) != code || err != nil {
				t.Errorf("%v has code %d, %v; want %d", asked, got, err, code)
			}
		}
	}
	for _, bad := range []time.Duration{0, Forever, time.Second} {
		if code, err := encodeRNRTimer(bad); err == nil {
			t.Errorf("%v has code %d, want an error", bad, code)
		}
	}
}

func TestAckTimeout(t *testing.T) {
	for asked, want := range map[time.Duration]uint8{Forever: 0, 1: 1, 67 * time.Millisecond: 14, 68 * time.Millisecond: 15, 2 * time.Hour: 31} {
		if got, err := encodeAckTimeout(asked); got != want || err != nil {
			t.Errorf("%v has code %d, %v; want %d", asked, got, err, want)
		}
	}
	// Zero must not turn into the code for never.
	for _, bad := range []time.Duration{0, -2, 3 * time.Hour} {
		if code, err := encodeAckTimeout(bad); err == nil {
			t.Errorf("%v has code %d, want an error", bad, code)
		}
	}
}
