package peer

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"
	"time"

	"github.com/goverbs/goverbs/uverbs"
)

// FuzzChannel has a peer send anything and hang up, which must end the conversation.
func FuzzChannel(f *testing.F) {
	f.Add([]byte(`{"Protocol":"p","Body":{"Size":1}}` + "\n" + `{"Protocol":"p","Error":"no"}`))
	f.Add([]byte(`{"Protocol":"p","Body":{"Endpoint":"4501","Remote":[]}}`))
	f.Fuzz(func(t *testing.T, sent []byte) {
		type offer struct {
			Size     int
			Endpoint uverbs.Endpoint
			Remote   uverbs.Remote
		}
		ours, theirs := net.Pipe()
		go func() {
			go io.Copy(io.Discard, theirs) //nolint:errcheck // It ends with the pipe.
			_, _ = theirs.Write(sent)
			_ = theirs.Close()
		}()
		received := 0
		_ = Converse(t.Context(), ours, "p", time.Minute, func(ctx context.Context, c *Channel) error {
			for ; ; received++ {
				if _, err := Await[offer](ctx, c); err != nil {
					return err
				}
			}
		})
		if lines := bytes.Count(sent, []byte("\n")) + 1; received > lines {
			t.Fatalf("%d messages from %d lines", received, lines)
		}
	})
}
