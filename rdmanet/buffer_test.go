package rdmanet_test

import (
	"errors"
	"io"
	"testing"
	"time"

	"github.com/goverbs/goverbs/rdmanet"
)

// flicker sends the pattern to a peer that echoes it, and has conn's buffers found
// idle whenever they are locked, until each has been unlocked in mid-stream a few times.
func flicker(t *testing.T, conn *rdmanet.Conn) {
	const cycles, piece = 4, 100_003
	var wasRead, wasWrite bool
	for reads, writes := 0, 0; min(reads, writes) < cycles; {
		echoed := make(chan error, 2)
		go func() { echoed <- send(conn, piece) }()
		go func() { echoed <- receive(conn, piece) }()
		for len(echoed) < 2 {
			read, write := conn.Locked()
			if wasRead && !read {
				reads++
			}
			if wasWrite && !write {
				writes++
			}
			wasRead, wasWrite = read, write
			if read || write {
				conn.EndPeriod()
				conn.EndPeriod()
			}
			time.Sleep(time.Millisecond)
		}
		check(t, errors.Join(<-echoed, <-echoed))
	}
	check(t, conn.CloseWrite())
	wantEOF(t, conn)
}

func TestBuffersAreUnlockedInMidStream(t *testing.T) {
	needsLockedBuffers(t)
	config := rdmanet.Config{ReadBuffer: 50_001, WriteBuffer: 40_001}
	t.Run("Go", func(t *testing.T) {
		a, b := pair(t, config)
		echo := background(t, func() error { return errors.Join(errorOf(io.Copy(b, b)), b.Close()) })
		flicker(t, a)
		check(t, echo())
	})
	withC(t, config, rdmanet.Config{}, "echo", func(t *testing.T, conn *rdmanet.Conn, peer *cPeer) {
		flicker(t, conn)
		peer.succeed(t)
	})
}
