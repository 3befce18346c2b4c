package interop

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

// A player posts seeded random requests on an end that is connected to itself. Raw
// frames only leave, since a QP does not hear its own.
type player struct {
	end
	*rand.Rand
	t      *testing.T
	config config
	// classes are the requests that the QP can post.
	classes []class
	// restartRecording drops what has been recorded so far.
	restartRecording func()

	psns     []uverbs.PSN
	requests uint64
	// slot is where the next entry should start, counting blocks.
	slot int
	// window is the key of the type 2 or list window, while that is bound.
	window uverbs.RKey
	// due counts the completions to come.
	due         int
	completions []completion
}

// loop connects the end to itself.
func (p *player) loop() {
	self := p.endpoint()
	p.connect(self)
	p.psns = append(p.psns, self.sender.PSN, self.PSN)
}

// A class is the requests that have one opcode and one layout.
type class struct {
	op uverbs.Opcode
	// spans is the length of the gather list; of a bind, 0 revokes.
	spans int
	// inline is the number of segments that inline data takes.
	inline int
	window uverbs.WindowType
}

const (
	segmentSize      = 16
	segmentsPerBlock = 4
	inlineHeader     = 4
	// largest is the most data segments in a request. It takes an entry past the
	// 256 bytes that fit a BlueFlame register.
	largest = 16
	// shortestFrame is a header with a VLAN tag.
	shortestFrame = 18
)

// addressSegments is how many follow the control segment to say where a request goes.
var addressSegments = map[uverbs.QPType]int{uverbs.UD: 3, uverbs.DCInitiator: 3, uverbs.XRCSend: 1, uverbs.RawPacket: 1}

// listClasses are those of a QP that binds lists, which end on both sides of a block and of BlueFlame's limit.
func listClasses() []class {
	all := []class{{op: uverbs.OpSend}, {op: uverbs.OpWrite, spans: 1}, {op: uverbs.OpFetchAdd, spans: 1}, {op: uverbs.OpLocalInvalidate}, {op: uverbs.OpSendInvalidate}}
	for _, n := range []int{1, 4, 5, 8, 9, largest} {
		all = append(all, class{op: uverbs.OpBind, window: uverbs.WindowList, spans: n})
	}
	return all
}

func classesOf(dev *uverbs.Device, qp uverbs.QPConfig) (all []class) {
	if qp.BindSGEs != 0 {
		return listClasses()
	}
	ops := []uverbs.Opcode{uverbs.OpSend, uverbs.OpSendImm, uverbs.OpWrite, uverbs.OpWriteImm}
	switch qp.Type {
	case uverbs.UD:
		ops = ops[:2]
	case uverbs.RawPacket:
		ops = ops[:1]
	default:
	}
	if qp.Windows {
		all = append(all, class{op: uverbs.OpLocalInvalidate}, class{op: uverbs.OpBind, window: uverbs.WindowType2, spans: 1},
			class{op: uverbs.OpBind, window: uverbs.WindowType1, spans: 1}, class{op: uverbs.OpBind, window: uverbs.WindowType1})
	}
	if qp.Type == uverbs.RC || receivers[qp.Type] != 0 {
		ops = append(ops, uverbs.OpRead)
		if qp.Windows {
			ops = append(ops, uverbs.OpSendInvalidate)
		}
		if dev.Supports(uverbs.FeatureAtomics) {
			all = append(all, class{op: uverbs.OpCompareSwap, spans: 1}, class{op: uverbs.OpFetchAdd, spans: 1})
		}
	}
	for _, op := range ops {
		// Entries that end at each segment of a block, and on both sides of BlueFlame's limit.
		fits := largest - 1 - addressSegments[qp.Type]
		sizes := []int{0, 1, 2, fits - 1, fits, fits + 1}
		if receivers[qp.Type] == 0 { // The others only move the same encoder along.
			sizes = append(sizes, 3, 4, 7)
		}
		for _, n := range sizes {
			if n <= qp.SendSGEs && (n > 0 || qp.Type != uverbs.RawPacket) {
				all = append(all, class{op: op, spans: n})
			}
			if op != uverbs.OpRead && n > 0 && n*segmentSize-inlineHeader <= qp.MaxInline {
				all = append(all, class{op: op, inline: n})
			}
		}
	}
	return all
}

// blocks is the length of c's entries. The sweep checks it against libmlx5's.
func (p *player) blocks(c class) int {
	header := map[uverbs.Opcode]int{
		uverbs.OpWrite: 2, uverbs.OpWriteImm: 2, uverbs.OpRead: 2, uverbs.OpCompareSwap: 3, uverbs.OpFetchAdd: 3,
		uverbs.OpBind: 8, uverbs.OpLocalInvalidate: 8,
	}[c.op]
	return (max(header, 1) + addressSegments[p.config.qp.Type] + c.spans + c.inline + segmentsPerBlock - 1) / segmentsPerBlock
}

// possible says whether the type 2 window is in the state that c needs.
func (p *player) possible(c class) bool {
	switch {
	case c.op == uverbs.OpSendInvalidate, c.op == uverbs.OpLocalInvalidate:
		return p.window != 0
	case c.window == uverbs.WindowType2:
		return p.window == 0
	}
	return true
}

func (p *player) pick(allowed func(class) bool) class {
	for {
		if c := p.classes[p.IntN(len(p.classes))]; p.possible(c) && allowed(c) {
			return c
		}
	}
}

// Each request has a cell in each zone of the region, so that it does not matter
// when libmlx5 copies what the adapter scattered to a CQE.
const (
	sourceZone = iota * regionSize / 4
	targetZone
	resultZone
	receiveZone

	cellSize = 512
	cells    = targetZone / cellSize
)

func (p *player) cell(zone int) int { return zone + int(p.requests%cells)*cellSize }

// request makes a request of class c, and the receive that it will use up, if any.
func (p *player) request(c class, flags uverbs.SendFlags) (r request, receives []request) {
	p.requests++
	p.slot += p.blocks(c)
	r = request{id: p.Uint64(), op: c.op, flags: flags, imm: p.Uint32(), compare: p.Uint64(), value: p.Uint64(), remote: p.remote()}
	r.remote = uverbs.Remote{Addr: r.remote.Addr + uint64(p.cell(targetZone)+8*p.IntN(8)), Key: r.remote.Key}
	if flags&uverbs.Unsignaled == 0 {
		p.due++
	}

	zone := sourceZone
	if c.op == uverbs.OpRead {
		zone = resultZone
	}
	for i := range c.spans {
		r.spans = append(r.spans, span{p.cell(zone) + 32*i + p.IntN(8), 1 + p.IntN(20)})
	}
	if c.inline > 0 {
		// The least and the most for the segments are as likely as all the rest.
		spare := []int{0, segmentSize - 1, p.IntN(segmentSize), p.IntN(segmentSize)}[p.IntN(4)]
		r.inline = make([]byte, max(c.inline*segmentSize-inlineHeader-spare, 1))
		rdmatest.Fill(r.inline, uint8(p.Uint32()))
	}

	if p.config.qp.Type == uverbs.RawPacket {
		r.flags |= p.flags(uverbs.Checksum)
		if missing := max(shortestFrame-r.length(), 0); c.inline > 0 {
			r.inline = append(r.inline, make([]byte, missing)...)
		} else {
			r.spans[0].length += missing
		}
		return r, nil
	}
	switch c.op {
	case uverbs.OpCompareSwap, uverbs.OpFetchAdd:
		r.spans = []span{{p.cell(resultZone), 8}}
	case uverbs.OpSendInvalidate, uverbs.OpLocalInvalidate:
		r.invalidate, p.window = p.window, 0
	default:
	}
	switch c.op {
	case uverbs.OpSend, uverbs.OpSendImm, uverbs.OpSendInvalidate, uverbs.OpWriteImm:
		p.due++
		return r, []request{p.receive(r)}
	default:
		return r, nil
	}
}

// receive divides a cell into a list of any length that serves r.
func (p *player) receive(r request) request {
	count := p.IntN(p.config.qp.RecvSGEs + 1)
	if p.config.qp.Type == uverbs.UD || r.length() > 0 && r.op != uverbs.OpWriteImm {
		count = max(count, 1)
	}
	receive := request{id: p.Uint64()}
	for i := range count {
		receive.spans = append(receive.spans, span{p.cell(receiveZone) + i*(cellSize/count), cellSize/count - p.IntN(8)})
	}
	return receive
}

// post posts one request of class c by itself.
func (p *player) post(c class, flags uverbs.SendFlags) {
	r, receives := p.request(c, flags)
	if c.op != uverbs.OpBind {
		p.postBatch([]request{r}, receives)
		return
	}
	b := binding{id: r.id, kind: c.window, flags: flags, spans: make([]span, max(c.spans, 1))}
	for i := range c.spans {
		b.spans[i] = span{p.IntN(regionSize / 2), 1 + p.IntN(regionSize/2)}
	}
	if c.spans > 0 {
		for _, right := range []uverbs.Access{uverbs.RemoteRead, uverbs.RemoteWrite, uverbs.RemoteAtomic} {
			if p.IntN(2) == 0 && (right != uverbs.RemoteAtomic || slices.Contains(p.classes, class{op: uverbs.OpFetchAdd, spans: 1})) {
				b.access |= right
			}
		}
	}
	if window := p.bind(b); c.window != uverbs.WindowType1 {
		p.window = window.Key
	}
}

func (p *player) postBatch(sends, receives []request) {
	if len(receives) > 0 {
		p.recv(receives...)
	}
	p.send(sends...)
}

func (p *player) collect(completions []completion) {
	for _, c := range completions {
		if c.Status != uverbs.StatusSuccess {
			p.t.Fatalf("%T, by request %d: %+v", p.end, p.requests, c)
		}
	}
	p.completions, p.due = append(p.completions, completions...), 0
}

func (p *player) settle() { p.collect(p.await(p.due)) }

// flags returns any of the given flags.
func (p *player) flags(of uverbs.SendFlags) uverbs.SendFlags {
	return uverbs.SendFlags(p.Uint32()) & of
}

// sweepBlocks is the size of the send ring that both libraries make for a sweep.
const sweepBlocks = 16

// sweep starts a lone request of every class at every slot of the ring. It
// returns the slot of each request that it posted.
func (p *player) sweep() (slots []int) {
	var missing [sweepBlocks][]class
	for slot := range missing {
		missing[slot] = slices.Clone(p.classes)
		p.Shuffle(len(p.classes), func(i, j int) { missing[slot][i], missing[slot][j] = missing[slot][j], missing[slot][i] })
	}
	for left := sweepBlocks * len(p.classes); left > 0; p.settle() {
		slot := p.slot % sweepBlocks
		var c class
		if i := slices.IndexFunc(missing[slot], p.possible); i >= 0 {
			c = missing[slot][i]
			missing[slot] = slices.Delete(missing[slot], i, i+1)
			left--
		} else {
			c = p.step(missing[:])
		}
		slots = append(slots, slot)
		p.post(c, p.flags(uverbs.Solicited|uverbs.Fence))
	}
	return slots
}

// step returns a request to move on with: a short one while some slot lacks a
// class that is possible, or else one that binds or invalidates the window.
func (p *player) step(missing [][]class) class {
	switch {
	case slices.ContainsFunc(missing, func(at []class) bool { return slices.ContainsFunc(at, p.possible) }):
		return class{op: uverbs.OpSend}
	case p.window == 0 && p.config.qp.BindSGEs != 0:
		return class{op: uverbs.OpBind, window: uverbs.WindowList, spans: 1}
	case p.window == 0:
		return class{op: uverbs.OpBind, window: uverbs.WindowType2, spans: 1}
	}
	return class{op: uverbs.OpLocalInvalidate}
}

// burst posts up to n requests with any flags, alone or in batches. The last is signalled.
func (p *player) burst(n int) {
	var sends, receives []request
	flush := func() {
		if len(sends) > 0 {
			p.postBatch(sends, receives)
		}
		sends, receives = nil, nil
	}
	for left := 1 + p.IntN(n); left > 0; left-- {
		flags := p.flags(uverbs.Solicited | uverbs.Fence | uverbs.Unsignaled)
		if left == 1 {
			flags &^= uverbs.Unsignaled
		}
		// Binds are few among the classes, and what follows them is of interest.
		binds := p.config.qp.Windows && p.IntN(5) == 0
		c := p.pick(func(c class) bool { return binds == (c.op == uverbs.OpBind) })
		if binds || p.IntN(4) == 0 {
			flush()
			p.post(c, flags)
			continue
		}
		r, more := p.request(c, flags)
		if len(r.spans) > 0 && len(r.spans) < p.config.qp.SendSGEs && c.op != uverbs.OpCompareSwap && c.op != uverbs.OpFetchAdd {
			r.spans = slices.Insert(r.spans, p.IntN(len(r.spans)+1), span{}) // takes no segment
		}
		sends, receives = append(sends, r), append(receives, more...)
	}
	flush()
	p.settle()
}

// nap arms the CQ and wakes it with a send.
func (p *player) nap() {
	solicited, completions := p.IntN(2) == 0, 2
	if p.config.qp.Type == uverbs.RawPacket {
		solicited, completions = false, 1
	}
	p.collect(p.sleep(solicited, func() { p.post(class{op: uverbs.OpSend, spans: 1}, uverbs.Solicited) }, completions))
}

// mix plays bursts and naps.
func (p *player) mix(rounds int) {
	for range rounds {
		// No longer than the unsignalled run that this library leaves alone.
		p.burst(max(min(p.config.qp.SendDepth/2, p.config.qp.RecvDepth, cells), 1))
		if p.IntN(4) == 0 {
			p.nap()
		}
	}
}

// lifeCycle gives the firmware every command that a QP and its queues can.
func (p *player) lifeCycle() {
	p.nap()
	p.resizeCQ(4 * p.config.cq.Depth)
	p.nap()
	if p.config.srq {
		p.limitSRQ(1)
	}
	p.moderateCQ(0x102, 0x304*time.Microsecond)
	p.restart()
	p.loop()
	p.nap()
}

// silence posts one more unsignalled request than half the queue.
func (p *player) silence() {
	write := class{op: uverbs.OpWrite, spans: 1}
	for range p.config.qp.SendDepth/2 + 1 {
		p.post(write, uverbs.Unsignaled)
	}
	p.post(write, 0)
	p.settle()
}

// wrapIndex records a mix that takes the send ring's index past 16 bits.
func (p *player) wrapIndex() {
	const nearly = 1<<16 - 100
	write := class{op: uverbs.OpWrite, inline: largest}
	quiet, _ := p.request(write, uverbs.Unsignaled)
	batch := slices.Repeat([]request{quiet}, p.config.qp.SendDepth/2)
	batch[len(batch)-1].flags = 0
	for p.slot = 0; p.slot < nearly; p.slot += len(batch) * p.blocks(write) {
		p.send(batch...)
		p.await(1)
	}
	p.restartRecording()
	for p.slot < nearly+300 {
		p.mix(1)
	}
}
