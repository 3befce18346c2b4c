package perf

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/adapter"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/uverbs"
)

// test is named as perftest's program, without "ib_".
type test string

var tests = []test{"send_lat", "send_bw", "write_lat", "write_bw", "read_lat", "read_bw", "atomic_lat", "atomic_bw"}

func (t test) latency() bool { return strings.HasSuffix(string(t), "_lat") }

func (t test) uses(operation string) bool { return strings.HasPrefix(string(t), operation+"_") }

// transports has perftest's names for them, the type of QP that makes requests, and the tests.
var transports = map[string]struct {
	requester uverbs.QPType
	tests     []test
}{
	"RC": {uverbs.RC, tests}, "XRC": {uverbs.XRCSend, tests}, "DC": {uverbs.DCInitiator, tests},
	"UC": {uverbs.UC, tests[:4]}, "UD": {uverbs.UD, tests[:2]}, "SRD": {uverbs.SRD, tests[:6]},
}

var errTransport = errors.New("want RC, UC, UD, XRC, DC or SRD")

const (
	// datagramSize fits the MTU of RoCE on plain Ethernet.
	datagramSize = 1024
	// srdMessageSize fits a send on every adapter with SRD.
	srdMessageSize = 4096
	wordSize       = 8
	largestSweep   = 8 << 20
	maxQPs         = 4096
	maxDepth       = 1 << 15
	// maxSamples bounds the memory of a latency test.
	maxSamples = 100_000_000
	// warmUp operations precede those that a latency test times.
	warmUp = 16
	// reportInterval is perftest's -D, for a test without end.
	reportInterval = 5 * time.Second
	// unset is the default of a number for which zero has a meaning.
	unset = -1
)

// plan is a measurement. The client makes it, and sends it to the server.
type plan struct {
	Test        test
	Transport   string
	Size        int
	Sweep       bool
	Iters       int
	Duration    time.Duration
	CompareSwap bool
	Events      bool

	Bidirectional, Reversed, Endless bool
	// CM has the connection manager connect the QPs.
	CM bool

	QPs, TxDepth, RxDepth, PostList, CQMod, Inline, ReadDepth int

	MTU                                     uverbs.MTU
	ServiceLevel, TrafficClass, AckExponent int
}

// number is a numeric part of a plan, with its flag and its limits.
type number struct {
	value  *int
	names  string
	lo, hi int
	usage  string
}

func (p *plan) numbers() []number {
	return []number{
		{&p.Size, "s,size", 1, adapter.MaxMessage, "`bytes` in a message (default 65536 for bandwidth, else the least)"},
		{&p.Iters, "n,iters", 1, math.MaxInt32, "`number` of operations for each QP and size"},
		{&p.QPs, "q,qp", 1, maxQPs, "`number` of QPs, for bandwidth"},
		{&p.TxDepth, "t,tx-depth", 1, maxDepth, "`number` of requests in flight on a QP"},
		{&p.RxDepth, "r,rx-depth", 1, maxDepth, "`number` of receives to keep posted"},
		{&p.PostList, "l,post_list", 1, maxDepth, "`number` of requests in one post"},
		{&p.CQMod, "Q,cq-mod", 1, maxDepth, "`number` of requests for each completion"},
		{&p.Inline, "I,inline_size", 0, math.MaxInt16, "send up to this many `bytes` inline"},
		{&p.ReadDepth, "o,outs", 0, math.MaxUint8, "`number` of reads or atomics in flight (default: the most)"},
		{&p.ServiceLevel, "S,sl", 0, 15, "service `level`"},
		{&p.TrafficClass, "tclass", unset, math.MaxUint8, "traffic `class`"},
		{&p.TrafficClass, "T,tos", unset, math.MaxUint8, "the same as --tclass: with -R, the type of `service`"},
		{&p.AckExponent, "u,qp-timeout", unset, 31, "send again after 4.096 µs times 2 to this `power`; 0 means never"},
	}
}

func (p *plan) declare(flags *cli.Flags) {
	*p = plan{Transport: "RC", Iters: 1000, QPs: 1, TxDepth: 128, RxDepth: 512, PostList: 1, CQMod: 16, Inline: 64, TrafficClass: unset, AckExponent: unset}
	for _, n := range p.numbers() {
		flags.Int(n.value, n.names, n.lo, n.hi, n.usage)
	}
	flags.Bool(&p.Sweep, "a,all", "try each power of two up to -s, or up to 8 MiB")
	flags.Duration(&p.Duration, "D,duration", "measure bandwidth for this `time`, instead of -n")
	flags.Bool(&p.Events, "e,events", "sleep until a completion, instead of polling")
	flags.Bool(&p.Bidirectional, "b,bidirectional", "have both ends transmit, and add their bandwidths")
	flags.Bool(&p.Reversed, "reversed", "have the server transmit")
	flags.Bool(&p.Endless, "run_infinitely", "report bandwidth every -D (default 5s), until either end is interrupted")
	flags.Bool(&p.CM, "R,rdma_cm", "meet and connect the QPs through rdma_cm; the server needs it too")
	flags.Func("c,connection", "`transport`: RC (default), UC, UD, XRC, DC or SRD", func(text string) error {
		p.Transport = strings.ToUpper(text)
		if p.requester() == 0 {
			return errTransport
		}
		return nil
	})
	flags.Func("A,atomic_type", "`operation`: FETCH_AND_ADD (default) or CMP_AND_SWAP", func(text string) error {
		p.CompareSwap = strings.EqualFold(text, "CMP_AND_SWAP")
		if !p.CompareSwap && !strings.EqualFold(text, "FETCH_AND_ADD") {
			return errors.New("want FETCH_AND_ADD or CMP_AND_SWAP")
		}
		return nil
	})
	adapter.DeclareMTU(flags, &p.MTU, ": the most that both ports carry")
}

func (p *plan) requester() uverbs.QPType { return transports[p.Transport].requester }

// firstSize is where a sweep starts.
func (p *plan) firstSize() int {
	if p.Test.uses("atomic") || p.Test == "write_lat" {
		return wordSize
	}
	return 2
}

func (p *plan) defaultSize() int {
	switch {
	case p.Test.uses("atomic"):
		return wordSize
	case p.requester() == uverbs.UD && (p.Sweep || !p.Test.latency()):
		return datagramSize
	case p.requester() == uverbs.SRD && p.Test.uses("send") && (p.Sweep || !p.Test.latency()):
		return srdMessageSize
	case p.Sweep:
		return largestSweep
	case p.Test.latency():
		return p.firstSize()
	}
	return 64 << 10
}

// complete fills in the size, and checks the plan, which may be a peer's.
func (p *plan) complete() error {
	p.Size = cmp.Or(p.Size, p.defaultSize())
	if p.Endless {
		p.Duration = cmp.Or(p.Duration, reportInterval)
	}
	for _, n := range p.numbers() {
		if *n.value < n.lo || *n.value > n.hi {
			return fmt.Errorf("flag %s is %d, not from %d to %d", n.names, *n.value, n.lo, n.hi)
		}
	}
	if p.requester() == uverbs.SRD && !p.Test.uses("send") {
		p.Inline = 0 // Only a send can be inline there.
	}
	switch {
	case !slices.Contains(tests, p.Test):
		return fmt.Errorf("there is no test %q; there are %v", p.Test, tests)
	case p.requester() == 0:
		return errTransport
	case !slices.Contains(transports[p.Transport].tests, p.Test):
		return fmt.Errorf("%s has no %s; it has %v", p.Transport, p.Test, transports[p.Transport].tests)
	case p.CM && p.requester() != uverbs.RC:
		return fmt.Errorf("-R connects only RC; for %s use -z, or neither", p.Transport)
	case (p.requester() == uverbs.UD || p.requester() == uverbs.SRD) && p.MTU != 0:
		return fmt.Errorf("-m does not apply to %s, which uses the port's MTU", p.Transport)
	case p.Test.uses("atomic") && p.Size != wordSize:
		return errors.New("an atomic has 8 bytes; leave out -s")
	case p.CompareSwap && !p.Test.uses("atomic"):
		return errors.New("-A is for atomic_lat and atomic_bw")
	case p.Test == "write_lat" && p.Size < wordSize:
		return errors.New("write_lat watches a word, so -s must be at least 8")
	case p.Test == "write_lat" && p.Events:
		return errors.New("write_lat cannot use -e: a write raises no event at its target")
	case p.Test.latency() && (p.QPs > 1 || p.PostList > 1 || p.Duration != 0 || p.Bidirectional):
		return errors.New("-q, -l, -b, -D and --run_infinitely are for bandwidth tests")
	case p.Endless && p.Sweep:
		return errors.New("--run_infinitely keeps to one size; leave out -a")
	case p.CM && p.ServiceLevel != 0:
		return errors.New("with -R the route decides the service level; use -T, not -S")
	case p.Test.latency() && p.Iters > maxSamples:
		return fmt.Errorf("a latency test keeps every sample, so -n can be at most %d", maxSamples)
	case p.PostList > p.TxDepth:
		return errors.New("-l cannot exceed -t")
	}
	return nil
}

func (p *plan) sizes() (sizes []int) {
	for size := p.firstSize(); p.Sweep && size < p.Size; size *= 2 {
		sizes = append(sizes, size)
	}
	return append(sizes, p.Size)
}

// rounds yields the size of each measurement.
func (p *plan) rounds(yield func(size int) bool) {
	for _, size := range p.sizes() {
		if !yield(size) {
			return
		}
	}
	for p.Endless && yield(p.Size) {
		continue
	}
}

// leads reports whether an end makes requests, and times them.
func (p *plan) leads(client bool) bool { return p.Bidirectional || client != p.Reversed }

// ackTimeout is zero for the default.
func (p *plan) ackTimeout() time.Duration {
	switch p.AckExponent {
	case unset:
		return 0
	case 0:
		return uverbs.Forever
	}
	return 4096 * time.Nanosecond << p.AckExponent
}

// operation returns the test's opcode, and what the target must grant it.
func (p *plan) operation() (uverbs.Opcode, uverbs.Access) {
	switch {
	case p.Test.uses("send"):
		return uverbs.OpSend, 0
	case p.Test.uses("write"):
		return uverbs.OpWrite, uverbs.RemoteWrite
	case p.Test.uses("read"):
		return uverbs.OpRead, uverbs.RemoteRead
	case p.CompareSwap:
		return uverbs.OpCompareSwap, uverbs.RemoteAtomic
	}
	return uverbs.OpFetchAdd, uverbs.RemoteAtomic
}
