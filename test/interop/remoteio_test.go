package interop

import (
	"bytes"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func (b bench) testRemoteIO(t *testing.T) {
	const at, length = 1001, 20001
	ours, theirs := b.pair(t, plain(uverbs.RC))
	remote := theirs.remote()
	remote.Len = regionSize // The peer tells only the address and the key.
	r := rdmatest.Must(ours.end.(*goEnd).QP.NewRemoteIO(remote, uverbs.RemoteIOConfig{BufferSize: 3000}))(t)
	r = r.WithContext(rdmatest.Context(t))

	rdmatest.Must(r.WriteAt(ours.want[:length], at))(t)
	copy(theirs.want[at:], ours.want[:length])

	got := make([]byte, regionSize)
	rdmatest.Must(r.ReadAt(got, 0))(t)
	if !bytes.Equal(got, theirs.want) {
		t.Error("the read differs from the C peer's region")
	}
	theirs.check("the write") // On iWARP, only the read has shown that it arrived.
}
