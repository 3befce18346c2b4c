package pingpong

import (
	"bytes"
	"testing"
)

func FuzzReadAddress(f *testing.F) {
	f.Add([]byte("0001:000011:ABCDEF:00000000000000000000ffffc0000201\x00"))
	f.Add([]byte("GET / HTTP/1.1\r\n"))
	f.Fuzz(func(t *testing.T, message []byte) {
		endpoint, err := readAddress(bytes.NewReader(message))
		if err != nil {
			return
		}
		var again bytes.Buffer
		if err := writeAddress(&again, endpoint); err != nil || !bytes.EqualFold(again.Bytes(), message[:addressLen]) {
			t.Fatalf("%q came back as %q, %v", message, &again, err)
		}
	})
}
