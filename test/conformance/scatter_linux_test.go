package conformance

import (
	"os"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

func TestScatterRefusesDMABuf(t *testing.T) {
	const size = 8
	dev := rdmatest.Open(t, uverbs.FeatureDMABuf)
	file, view := newDMABuf(t, os.Getpagesize())
	l := scatterLink(t, dev, uverbs.RC, uverbs.CQConfig{})
	buf := rdmatest.Must(l.b.PD.RegisterDMABuf(file, 0, len(view), 0, readWrite))(t).Slice(0, size)
	srq := rdmatest.Must(l.b.PD.NewSRQ(uverbs.SRQConfig{ScatterToCQE: true}))(t)
	qp, theirs, sgl := l.b.QP, l.a.MR.Slice(0, 2*size), []uverbs.Slice{l.b.MR.Slice(0, size), buf}

	// The CPU has no part in these. Coming first, they also leave the region known to the QP.
	rdmatest.Fill(view, 1)
	rdmatest.Check(t, qp.Write(1, buf, theirs.Remote()))
	expect(t, l.b, done(1, uverbs.OpWrite, size))
	sameBytes(t, "what the dma-buf sent", theirs.Bytes()[:size], view[:size])
	l.fill()
	rdmatest.Check(t, l.a.QP.Write(2, theirs.Slice(0, size), buf.Remote()))
	expect(t, l.a, done(2, uverbs.OpWrite, size))
	sameBytes(t, "what the peer wrote", view[:size], theirs.Bytes()[:size])

	refusals := map[string]error{
		"Read":                 qp.Read(0, buf, theirs.Remote()),
		"a read":               errorOf(qp.PostSend(uverbs.SendWR{Op: uverbs.OpRead, Local: buf, Remote: theirs.Remote()})),
		"a read of a list":     errorOf(qp.PostSend(uverbs.SendWR{Op: uverbs.OpRead, SGL: sgl, Remote: theirs.Remote()})),
		"Recv":                 qp.Recv(0, buf),
		"a receive":            errorOf(qp.PostRecv(uverbs.RecvWR{Local: buf})),
		"a receive of a list":  errorOf(qp.PostRecv(uverbs.RecvWR{SGL: sgl})),
		"a shared receive":     errorOf(srq.PostRecv(uverbs.RecvWR{Local: buf})),
		"a shared one, a list": errorOf(srq.PostRecv(uverbs.RecvWR{SGL: sgl})),
	}
	if dev.Supports(uverbs.FeatureAtomics) {
		refusals["an atomic"] = errorOf(qp.PostSend(uverbs.SendWR{Op: uverbs.OpFetchAdd, Local: buf, Remote: theirs.Remote()}))
	}
	for name, err := range refusals {
		t.Run(name, func(t *testing.T) { expectError(t, err, uverbs.ErrAccess, "ScatterToCQE") })
	}
	l.ping(t)
}
