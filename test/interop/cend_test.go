package interop

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/uverbs"
)

// peer is a process of internal/rig/peers/peer.c. It serves one end at a time.
type peer struct {
	// source is the address that the process uses.
	source   uverbs.GIDEntry
	ethernet bool
	// efa says that paths have only a GID, and oldEFA that libefa cannot write.
	efa, oldEFA bool
	process     *os.Process
	in          *bufio.Writer
	out         *bufio.Reader
}

func startPeer(t *testing.T, dev *uverbs.Device, source uverbs.GIDEntry) *peer {
	t.Helper()
	p := &peer{source: source, efa: dev.Supports(uverbs.FeatureSRD)}
	p.ethernet = rdmatest.Must(dev.Port(1))(t).LinkLayer == uverbs.Ethernet
	name, environ := dev.Name(), os.Environ()
	if prefix := os.Getenv(testenv.RDMACoreVar); p.efa {
		// On one adapter, a request would arrive even if it named the wrong end.
		name = cmp.Or(os.Getenv(testenv.DeviceVar+"2"), name)
		if p.oldEFA = prefix == ""; !p.oldEFA {
			environ = append(environ, "LD_LIBRARY_PATH="+filepath.Join(prefix, "lib"))
		}
	}
	cmd := exec.CommandContext(t.Context(), testenv.Built(t, "peer"), name, strconv.Itoa(source.Index), "serve")
	in, out := rdmatest.Must(cmd.StdinPipe())(t), rdmatest.Must(cmd.StdoutPipe())(t)
	cmd.Env, cmd.Stderr = environ, cmd.Stdout
	rdmatest.Check(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() }) // The context has killed it.
	p.process, p.in, p.out = cmd.Process, bufio.NewWriter(in), bufio.NewReader(out)
	return p
}

// cEnd is an end in libibverbs.
type cEnd struct {
	*peer
	t         *testing.T
	transport uverbs.QPType
	laterPSNs []uverbs.PSN
	via       route
	self      address
	region    uverbs.Remote
}

// newEnd returns an end that lasts until the test ends.
func (p *peer) newEnd(t *testing.T, c config) *cEnd {
	t.Helper()
	e, qp := &cEnd{peer: p, t: t, transport: c.qp.Type, via: c.via, laterPSNs: c.psns}, c.qp
	ctx := rdmatest.Context(t)
	context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			_ = p.process.Kill() // ends a hang
		}
	})
	e.put("create_cq", uint64(c.cq.Depth), bit(c.cq.WideEntries))
	switch {
	case c.domain != nil:
		e.put("open_domain " + c.domain.Name())
	case qp.Type == uverbs.XRCSend:
		e.put("open_domain -")
	}
	var srq uverbs.SRQN
	if c.srq {
		e.put("create_srq", uint64(qp.RecvDepth), uint64(qp.RecvSGEs))
		srq, qp.RecvDepth, qp.RecvSGEs = uverbs.SRQN(e.number(e.answer()[0])), 0, 0
	}
	if c.flush {
		e.put("allow_flush")
	}
	e.put("create_mr", regionSize, c.iova, bit(c.relaxed), uint64(c.region))
	e.region = e.answerRemote()

	second := uverbs.QPConfig{Type: receivers[qp.Type]}
	e.self.sender = e.createQP(sendingQP, qp, c.srq && second.Type == 0, c.atomicWrite)
	switch e.self.Endpoint = e.self.sender; second.Type {
	case uverbs.XRCRecv:
		e.self.Endpoint = e.createQP(receivingQP, second, false, false)
		e.self.SRQ = srq
	case uverbs.DCTarget:
		second.DCKey = dcKey
		e.self.Endpoint = e.createQP(receivingQP, second, true, false)
		e.self.QP = e.connectQP(receivingQP, 0, e.self.Endpoint)
	default:
	}
	e.nextPSNs()
	t.Cleanup(func() {
		e.put("destroy")
		e.answer()
	})
	return e
}

// The C peer's numbers for its QPs.
const sendingQP, receivingQP = 0, 1

func (e *cEnd) createQP(which uint64, qp uverbs.QPConfig, srq, atomicWrite bool) uverbs.Endpoint {
	e.put("create_qp", which, uint64(qp.Type), bit(srq), uint64(qp.SendDepth), uint64(qp.RecvDepth), uint64(qp.SendSGEs), uint64(qp.RecvSGEs),
		uint64(qp.MaxInline), uint64(qp.QKey), uint64(qp.DCKey), uint64(qp.BindSGEs), bit(atomicWrite))
	words := e.answer()
	// Only what C programs commonly exchange.
	return uverbs.Endpoint{
		QP: uverbs.QPN(e.number(words[0])), LID: uverbs.LID(e.number(words[1])), GID: rdmatest.Must(uverbs.ParseGID(words[2]))(e.t),
		QKey: qp.QKey, DCKey: qp.DCKey,
	}
}

func (e *cEnd) nextPSNs() {
	e.self.sender.PSN, e.self.PSN, e.laterPSNs = e.laterPSNs[0], e.laterPSNs[1], e.laterPSNs[2:]
}

func bit(b bool) uint64 {
	if b {
		return 1
	}
	return 0
}

// put queues a word and numbers. A failure to write shows in the next answer.
func (e *cEnd) put(word string, numbers ...uint64) {
	text := append(append(e.in.AvailableBuffer(), ' '), word...)
	for _, n := range numbers {
		text = strconv.AppendUint(append(text, ' '), n, 16)
	}
	_, _ = e.in.Write(text)
}

func (e *cEnd) putBytes(b []byte) {
	e.put("")
	_, _ = e.in.Write(b)
}

func (e *cEnd) putFlags(f uverbs.SendFlags) {
	e.put("", bit(f&uverbs.Unsignaled == 0), bit(f&uverbs.Solicited != 0), bit(f&uverbs.Checksum != 0), bit(f&uverbs.Fence != 0))
}

func (e *cEnd) putSpans(spans []span) {
	e.put("", uint64(len(spans)))
	for _, s := range spans {
		e.put("", uint64(s.at), uint64(s.length))
	}
}

func (e *cEnd) flush() {
	if e.in.Buffered() > 0 {
		e.put("")
		_ = e.in.Flush() // A peer that has died explains itself in its answer.
	}
}

// answer sends what is queued, and returns the words of the next answer.
func (e *cEnd) answer() []string {
	e.flush()
	line, err := e.out.ReadString('\n')
	rest, ok := strings.CutPrefix(line, "=")
	if err != nil || !ok {
		e.t.Fatalf("the C peer said %q (%v)", line, err)
	}
	return strings.Fields(rest)
}

func (e *cEnd) number(word string) uint64 {
	n, err := strconv.ParseUint(word, 16, 64)
	if err != nil {
		e.t.Fatal(err)
	}
	return n
}

func (e *cEnd) answerRemote() uverbs.Remote {
	words := e.answer()
	return uverbs.Remote{Addr: e.number(words[0]), Key: uverbs.RKey(e.number(words[1]))}
}

func (e *cEnd) endpoint() address     { return e.self }
func (e *cEnd) remote() uverbs.Remote { return e.region }
func (e *cEnd) resizeCQ(depth int)    { e.put("resize_cq", uint64(depth)) }
func (e *cEnd) limitSRQ(limit int)    { e.put("limit_srq", uint64(limit)) }

func (e *cEnd) moderateCQ(count int, period time.Duration) {
	e.put("moderate_cq", uint64(count), uint64(period.Microseconds()))
}

func (e *cEnd) restart() {
	e.put("restart_qp", sendingQP)
	if e.transport == uverbs.XRCSend {
		e.put("restart_qp", receivingQP)
	}
	e.nextPSNs()
}

func (e *cEnd) connect(peer address) {
	e.put("aim", uint64(peer.QP), uint64(peer.QKey), uint64(peer.SRQ), uint64(peer.DCKey))
	e.connectQP(sendingQP, e.self.sender.PSN, peer.Endpoint)
	if e.transport == uverbs.XRCSend {
		e.connectQP(receivingQP, e.self.PSN, peer.sender)
	}
}

func (e *cEnd) connectQP(which uint64, psn uverbs.PSN, peer uverbs.Endpoint) uverbs.QPN {
	global := e.via.global || e.ethernet || e.efa || peer.GRHRequired
	e.put("connect_qp", which, uint64(peer.QP), uint64(peer.PSN), uint64(psn), uint64(peer.LID), uint64(e.via.serviceLevel), bit(global))
	if global {
		e.put("", uint64(e.via.trafficClass), uint64(e.via.flowLabel), uint64(e.via.hops()))
		e.putBytes(peer.GID[:])
	}
	return uverbs.QPN(e.number(e.answer()[0]))
}

func (e *cEnd) holdQP(number uverbs.QPN) {
	e.put("hold_qp", uint64(number))
	e.answer()
}

func (e *cEnd) steer(rule uverbs.FlowRule) {
	e.put("create_flow", uint64(rule.DestinationPort), uint64(rule.Source.Bits()))
	e.putBytes(rule.Source.Addr().AsSlice())
	e.putBytes(rule.DestinationMAC)
	e.answer()
}

func (e *cEnd) store(memory []byte) {
	e.put("store")
	e.putBytes(memory)
	e.answer()
}

func (e *cEnd) load() []byte {
	e.put("load")
	e.answer()
	memory := make([]byte, regionSize)
	rdmatest.Must(io.ReadFull(e.out, memory))(e.t)
	return memory
}

func (e *cEnd) send(batch ...request) {
	if r := batch[0]; r.op == uverbs.OpAtomicWrite {
		e.put("atomic_write", r.id, r.remote.Addr, uint64(r.remote.Key), r.value)
		e.answer()
		return
	}
	e.put("post_send", uint64(len(batch)))
	for _, r := range batch {
		e.put("", r.id)
		e.put(opcodes[r.op].request)
		e.putFlags(r.flags)
		e.put("", uint64(r.imm), uint64(r.invalidate), r.remote.Addr, uint64(r.remote.Key), r.compare, r.value)
		e.putSpans(r.spans)
		e.put("", uint64(len(r.inline)))
		e.putBytes(r.inline)
	}
	e.answer()
}

func (e *cEnd) recv(batch ...request) {
	e.put("post_recv", uint64(len(batch)))
	for _, r := range batch {
		e.put("", r.id)
		e.putSpans(r.spans)
	}
	e.answer()
}

func (e *cEnd) bind(b binding) uverbs.Remote {
	e.put("bind_window", uint64(b.kind), b.id)
	e.putFlags(b.flags)
	e.putSpans(b.spans)
	e.put("", bit(b.access&uverbs.RemoteRead != 0), bit(b.access&uverbs.RemoteWrite != 0), bit(b.access&uverbs.RemoteAtomic != 0))
	return e.answerRemote()
}

func (e *cEnd) await(n int) (all []completion) {
	e.put("await", uint64(n))
	for range n {
		words := e.answer()
		word := func() (w string) {
			w, words = words[0], words[1:]
			return w
		}
		next := func() uint64 { return e.number(word()) }
		flag := func(f uverbs.CompletionFlags) uverbs.CompletionFlags { return f * uverbs.CompletionFlags(next()) }
		c := completion{
			ID: next(), Status: uverbs.Status(next()), Op: word(), QP: uverbs.QPN(next()), Len: int(next()),
			Flags: flag(uverbs.HasImm) | flag(uverbs.HasInvalidated) | flag(uverbs.HasGRH) | flag(uverbs.ChecksumOK),
			Imm:   uint32(next()), Invalidated: uverbs.RKey(next()),
			SourceQP: uverbs.QPN(next()), SourceLID: uverbs.LID(next()), ServiceLevel: uint8(next()),
		}
		if e.transport == uverbs.RawPacket && c.Op == "recv" {
			c.QP = e.self.QP // libmlx5 gives the flow's tag.
		}
		if e.efa {
			c.SourceLID = 0 // libefa gives the number of a handle.
		}
		all = append(all, c.defined(e.transport))
	}
	return all
}

func (e *cEnd) sleep(solicited bool, cause func(), n int) []completion {
	e.put("arm", bit(solicited))
	cause()
	e.put("wake")
	return e.await(n)
}
