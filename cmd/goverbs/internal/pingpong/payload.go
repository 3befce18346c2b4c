package pingpong

import "fmt"

// The C programs fill their buffer with one byte. With -c, the client also marks
// the start of each of its pages. The server sends back what it receives.
const (
	filler       = 0x7b
	pageMark     = 0
	smallestPage = 4096
	// poison is neither, so that a byte which does not arrive is noticed.
	poison = 0xff
)

func fill(b []byte, value byte) {
	for i := range b {
		b[i] = value
	}
}

// markPages satisfies a peer with pages of any size.
func markPages(b []byte) {
	for i := 0; i < len(b); i += smallestPage {
		b[i] = pageMark
	}
}

// verify checks every byte of a message, whatever the size of the client's pages.
func verify(message []byte, size int) error {
	if len(message) != size {
		return fmt.Errorf("invalid data: %d bytes, not %d; give both ends the same -s", len(message), size)
	}
	for i, b := range message {
		switch {
		case b == pageMark && i%smallestPage == 0:
		case b == filler && i > 0:
		case b == filler:
			return fmt.Errorf("invalid data: byte 0 is %#02x; give the client -c too", b)
		default:
			return fmt.Errorf("invalid data: byte %d of %d is %#02x", i, size, b)
		}
	}
	return nil
}
