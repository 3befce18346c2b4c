package pingpong

import (
	"strings"
	"testing"
	"time"
)

func TestAddress(t *testing.T) {
	const wire = "0011:0001ab:fedcba:00000000000000000000ffffc0000201\x00"
	e, err := readAddress(strings.NewReader(wire), false)
	if want := "LID 0x0011, QPN 0x0001ab, PSN 0xfedcba, GID ::ffff:192.0.2.1"; err != nil || describe(e, false) != want {
		t.Fatalf("%s, %v; want %s", describe(e, false), err, want)
	}
	var again strings.Builder
	if err := writeAddress(&again, e, false); err != nil || again.String() != wire {
		t.Errorf("%q, %v", &again, err)
	}
	for i := range wire {
		for _, bad := range []string{wire[:i], wire[:i] + "\x1b" + wire[i+1:]} {
			if _, err := readAddress(strings.NewReader(bad), false); err == nil {
				t.Errorf("%q is accepted", bad)
			}
		}
	}
}

func TestVerifySeesEveryByte(t *testing.T) {
	message := make([]byte, smallestPage+10)
	fill(message, filler)
	markPages(message)
	if err := verify(message, len(message)); err != nil {
		t.Fatal(err)
	}
	if verify(message[:10], len(message)) == nil {
		t.Error("a short message passes")
	}
	for i := range message {
		message[i] ^= 1
		if verify(message, len(message)) == nil {
			t.Fatalf("a wrong byte at %d passes", i)
		}
		message[i] ^= 1
	}
}

func TestReport(t *testing.T) {
	const want = "8192000 bytes in 2.00 seconds = 32.77 Mbit/sec\n1000 iters in 2.00 seconds = 2000.00 usec/iter\n"
	var got strings.Builder
	if err := report(&got, 4096, 1000, 2*time.Second); err != nil || got.String() != want {
		t.Errorf("%q, %v", &got, err)
	}
}
