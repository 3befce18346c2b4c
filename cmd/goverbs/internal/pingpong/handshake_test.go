package pingpong

import (
	"bytes"
	"testing"
)

func FuzzReadAddress(f *testing.F) {
	f.Add([]byte("0001:000011:ABCDEF:00000000000000000000ffffc0000201\x00"), false)
	f.Add([]byte("0001:000011:000012:ABCDEF:000013:00000000000000000000ffffc0000201\x00"), true)
	f.Add([]byte("GET / HTTP/1.1\r\n"), false)
	f.Fuzz(func(t *testing.T, message []byte, xrc bool) {
		address, err := readAddress(bytes.NewReader(message), xrc)
		if err != nil {
			return
		}
		if again := formatAddress(address, xrc); !bytes.EqualFold([]byte(again), message[:len(again)]) {
			t.Fatalf("%q came back as %q", message, again)
		}
	})
}
