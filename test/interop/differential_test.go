package interop

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/rig/need"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sim/connectx/record"
	"github.com/goverbs/goverbs/internal/sim/connectx/remote"
	"github.com/goverbs/goverbs/uverbs"
)

// A difference is one that the provider means to have from libmlx5.
type difference struct {
	reason string
	// only picks the scenarios that may show it, if not all may.
	only func(scenario) bool
	// undo makes our record like libmlx5's in this one respect, and reports whether it had to.
	undo func(ours, theirs *record.Record) bool
}

// intended lists every difference. Each must show, so that none outlives its reason.
var intended = []difference{
	{
		reason: "Scatter-to-CQE is off by default: the CPU makes the copy, and cannot write all that can be registered.",
		undo: func(ours, theirs *record.Record) bool {
			off := func(ours, _ uint64) bool { return ours == 0 }
			receive, send := adopt(ours, theirs, "cs_res", off), adopt(ours, theirs, "cs_req", off)
			return receive || send
		},
	},
	{
		reason: "Send rings can be smaller: libmlx5 sizes each entry for a bind and the data together.",
		only:   func(s scenario) bool { return strings.HasPrefix(s.name, "life cycle") },
		undo: func(ours, theirs *record.Record) bool {
			less := func(ours, theirs uint64) bool { return ours < theirs }
			return adopt(ours, theirs, "log_sq_size", less) || ours.Name == "CREATE_SQ" && adopt(ours, theirs, "log_wq_sz", less)
		},
	},
	{
		reason: "An SRQ can be half the size: libmlx5 adds a wait queue, for entries that met a page fault.",
		undo: func(ours, theirs *record.Record) bool {
			half := func(ours, theirs uint64) bool { return ours+1 == theirs }
			return ours.Name == "CREATE_RMP" && adopt(ours, theirs, "log_wq_sz", half) || adopt(ours, theirs, "log_xrc_srq_size", half)
		},
	},
	{
		reason: "An SRQ goes round all its slots in ascending order, which adapters prefetch; libmlx5 reuses them as they complete.",
		only:   func(s scenario) bool { return strings.HasPrefix(s.name, "mix with SRQ") },
		undo: func(ours, theirs *record.Record) bool {
			const nextAt, slots = 3, 16 // the low byte of next_wqe_index, in mlx5_wqe_srq_next_seg
			if ours.Kind != record.Receive || uint64(ours.Bytes[nextAt]) != (ours.Value("slot")+1)%slots {
				return false
			}
			ours.Bytes[nextAt] = theirs.Bytes[nextAt]
			return adopt(ours, theirs, "slot", func(_, _ uint64) bool { return true })
		},
	},
	{
		reason: "An unsignalled run longer than half the queue gets a hidden completion, so that the queue cannot jam.",
		only:   func(s scenario) bool { return s.name == "silence" },
		undo: func(ours, theirs *record.Record) bool {
			const flagsAt, signaled = 11, 0x08 // fm_ce_se of mlx5_wqe_ctrl_seg
			if ours.Kind != record.Send || ours.Value("index") != mixDepth/2 || ours.Bytes[flagsAt]&^theirs.Bytes[flagsAt] != signaled {
				return false
			}
			ours.Bytes[flagsAt] &^= signaled
			return true
		},
	},
}

// adopt gives our record libmlx5's value of a field, if they differ as allowed.
func adopt(ours, theirs *record.Record, name string, allowed func(ours, theirs uint64) bool) bool {
	our, their := ours.Value(name), theirs.Value(name)
	if our == their || !allowed(our, their) {
		return false
	}
	ours.Fields = slices.DeleteFunc(ours.Fields, func(f record.Field) bool { return f.Name == name })
	ours.Fields = append(ours.Fields, record.Field{Name: name, Value: their})
	sortFields(ours)
	return true
}

func sortFields(r *record.Record) {
	slices.SortFunc(r.Fields, func(a, b record.Field) int { return strings.Compare(a.Name, b.Name) })
}

type scenario struct {
	name   string
	config config
	play   func(*player)
	// sweep checks that play's entries start at the slots that it meant.
	sweep bool
}

const mixDepth = 16

// roomy has the largest entries, for which both libraries make rings of one size.
func roomy(transport uverbs.QPType, depth int) config {
	c := plain(transport)
	c.qp.SendDepth, c.qp.RecvDepth, c.cq.Depth = depth, depth, 2*depth
	c.qp.SendSGEs, c.qp.MaxInline = largest, largest*segmentSize-inlineHeader
	return c
}

func scenarios() (all []scenario) {
	mix := func(p *player) { p.mix(40) }
	for _, transport := range []uverbs.QPType{uverbs.RC, uverbs.UC, uverbs.UD, uverbs.XRCSend, uverbs.DCInitiator, uverbs.RawPacket} {
		add := func(name string, c config, via route, play func(*player)) {
			c.via, c.srq = via, c.srq && transport != uverbs.RawPacket || receivers[transport] != 0
			all = append(all, scenario{name: name + "/" + transport.String(), config: c, play: play})
		}
		// How long a frame's entry is depends on the adapter, so mixes alone take those round the ring.
		if transport != uverbs.RawPacket {
			all = append(all, scenario{name: "sweep/" + transport.String(), config: roomy(transport, 2), sweep: true})
		}

		c := roomy(transport, mixDepth)
		c.qp.RecvSGEs = 4
		if !c.srq {
			add("mix", c, route{}, mix)
		}
		c.srq, c.qp.RecvSGEs, c.qp.RecvDepth, c.cq.WideEntries = true, 3, 7, true
		if transport != uverbs.RawPacket {
			add("mix with SRQ", c, marked, mix)
		}

		for _, size := range []struct {
			depth, sges, inline int
			srq, other          bool
		}{{1, 1, 1, false, false}, {128, 2, 64, false, true}, {80, 5, 400, true, false}, {15, 1, 28, true, true}} {
			if transport > uverbs.UD && size.depth != 1 && size.depth != 80 {
				continue // Their queues and paths are made by the same code.
			}
			c, via := plain(transport), route{}
			c.qp.SendDepth, c.qp.RecvDepth, c.cq.Depth = 2*size.depth+2, size.depth, 3*size.depth
			c.qp.SendSGEs, c.qp.RecvSGEs, c.qp.MaxInline, c.srq = size.sges, size.sges, size.inline, size.srq
			if size.other {
				c.cq.WideEntries, c.relaxed, c.qp.Windows, via = true, true, false, marked
			}
			add(fmt.Sprint("life cycle/", size.depth), c, via, (*player).lifeCycle)
		}
	}
	lists := func(depth int) config {
		c := roomy(uverbs.RC, depth)
		c.qp.BindSGEs, c.qp.RecvSGEs = largest, 4
		return c
	}
	return append(all,
		scenario{name: "sweep/lists", config: lists(2), sweep: true},
		// A list window takes three binds at a time.
		scenario{name: "mix/lists", config: lists(6), play: mix},
		scenario{name: "silence", config: roomy(uverbs.RC, mixDepth), play: (*player).silence},
		scenario{name: "index wrap", config: roomy(uverbs.RC, 128), play: (*player).wrapIndex})
}

// transcript is all that one library did in a scenario.
type transcript struct {
	records     []record.Record
	completions []completion
	memory      []byte
	psns        []uverbs.PSN
}

func (s scenario) perform(t *testing.T, b bench, model *remote.Model, create func(config) end) transcript {
	t.Helper()
	start := func() { rdmatest.Check(t, model.Start()) }
	start()
	p := &player{
		end: create(s.config), Rand: rand.New(rand.NewPCG(1, uint64(len(s.name)))), t: t, config: s.config,
		classes: classesOf(b.dev, s.config.qp), restartRecording: start,
	}
	memory := make([]byte, regionSize)
	rdmatest.Fill(memory, 1)
	p.store(memory)
	p.loop()
	var slots []int
	if s.sweep {
		slots = p.sweep()
	} else {
		s.play(p)
	}
	result := transcript{memory: p.load(), psns: p.psns}

	self := p.endpoint()
	for _, c := range p.completions {
		// The QPs' numbers differ.
		numbers := []uverbs.QPN{0, self.QP, self.sender.QP}
		c.QP, c.SourceQP = uverbs.QPN(slices.Index(numbers, c.QP)), uverbs.QPN(slices.Index(numbers, c.SourceQP))
		c.Invalidated = 0 // TestPeer checks it.
		if b.ethernet {
			c.ServiceLevel = 0 // It has no meaning there.
		}
		result.completions = append(result.completions, c)
	}
	var recorded []int
	for _, r := range rdmatest.Must(model.Stop())(t) {
		if r.Kind == record.Send {
			recorded = append(recorded, int(r.Value("slot")))
		}
		result.records = append(result.records, anonymous(r))
	}
	if s.sweep && !slices.Equal(slots, recorded) {
		t.Errorf("%T did not put its entries where the sweep meant (-want +got):\n%s", p.end, cmp.Diff(slots, recorded))
	}
	return result
}

// anonymous drops what differs between any two runs. The addresses in an entry
// stay, since both regions have one IOVA, and so does a window's "any QP".
func anonymous(r record.Record) record.Record {
	const windowQPAt = 68 // qpn_mkey of mlx5_wqe_mkey_context_seg, in a UMR entry
	anyQP := []byte{0xff, 0xff, 0xff}
	r.Ranges = slices.DeleteFunc(r.Ranges, func(g record.Range) bool { return g.Class == record.Address })
	c := r.Comparable()
	if r.Kind == record.Send && r.Name == "UMR" && bytes.HasPrefix(r.Bytes[windowQPAt:], anyQP) {
		copy(c.Bytes[windowQPAt:], anyQP)
	}
	sortFields(&c)
	return c
}

// compare reports the first few differences, and notes the intended ones in seen.
func (s scenario) compare(t *testing.T, ours, theirs transcript, seen map[string]bool) {
	t.Helper()
	const enough = 5
	reported := 0
	allowed := slices.DeleteFunc(slices.Clone(intended), func(d difference) bool { return d.only != nil && !d.only(s) })
	for i := range theirs.records {
		their := &theirs.records[i]
		if i == len(ours.records) {
			break
		}
		our := &ours.records[i]
		if our.Kind != their.Kind || our.Name != their.Name {
			t.Fatalf("record %d:\n   ours: %v\nlibmlx5: %v", i, our, their)
		}
		for _, d := range allowed {
			if d.undo(our, their) {
				seen[d.reason] = true
			}
		}
		if !slices.Equal(our.Fields, their.Fields) || !bytes.Equal(our.Bytes, their.Bytes) {
			t.Errorf("record %d:\n   ours: %v\nlibmlx5: %v", i, our, their)
			reported++
			if reported == enough {
				t.FailNow()
			}
		}
	}
	if len(ours.records) != len(theirs.records) || len(ours.records) == 0 {
		t.Errorf("%d records, and %d through libmlx5", len(ours.records), len(theirs.records))
	}
	if !slices.Equal(ours.completions, theirs.completions) {
		t.Errorf("completions (-libmlx5 +ours):\n%s", cmp.Diff(theirs.completions, ours.completions))
	}
	if !bytes.Equal(ours.memory, theirs.memory) {
		t.Error("the regions differ in the end")
	}
	t.Logf("compared %d records and %d completions", len(ours.records), len(ours.completions))
}

// TestDifferential plays each scenario through this library and through libmlx5,
// and compares what the ConnectX model was given.
func TestDifferential(t *testing.T) {
	testenv.Guest(t)
	model, err := remote.Open(testenv.Device(t))
	if errors.Is(err, errors.ErrUnsupported) {
		need.ConnectX.Skip(t, err.Error())
	}
	rdmatest.Check(t, err)
	t.Setenv("GOVERBS_CONSERVATIVE", "0") // libmlx5 uses BlueFlame.
	b := newBench(t)
	newGoEnd(t, b.dev, plain(uverbs.RC)) // The kernel makes objects of its own for the first QP.

	all, played, seen := scenarios(), 0, map[string]bool{}
	for _, s := range all {
		t.Run(s.name, func(t *testing.T) {
			rdmatest.NeedsType(t, b.dev, s.config.qp.Type)
			s.config.iova, s.config.qp.Source, s.config.cq.Spin = 0x010203040000, b.source, -1
			ours := s.perform(t, b, model, func(c config) end { return newGoEnd(t, b.dev, c) })
			s.config.psns = ours.psns
			theirs := s.perform(t, b, model, func(c config) end { return b.newEnd(t, c) })
			s.compare(t, ours, theirs, seen)
			played++
		})
	}
	for _, d := range intended {
		if played == len(all) && !seen[d.reason] {
			t.Errorf("no scenario shows this any more: %s", d.reason)
		}
	}
}
