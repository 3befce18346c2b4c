//go:build linux

package safety_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/uverbs"
)

const (
	walkers, stepsEach = 4, 1000
	// Shallow queues fill and wrap often.
	walkDepth = 6
	// A slice is at most so long, which lets two fit a datagram.
	maxSlice       = 256
	walkRegionSize = 4096
	// walkCQDepth is above the sum of the queues' depths.
	walkCQDepth = 127
)

// A seed fixes what each goroutine chooses, though not how they interleave.
func TestRandomWalk(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(walkers))
	for start, s := time.Now(), *seed; ; s++ {
		if !t.Run(fmt.Sprint("seed ", s), func(t *testing.T) { walk(t, s) }) || time.Since(start) >= *soak {
			return
		}
	}
}

// world is what the walkers share. Any of them may use anything in it, also
// while another closes that.
type world struct {
	reference
	t       *testing.T
	iWARP   bool
	dev     *uverbs.Device
	pd      *uverbs.PD
	cqs     [2]*uverbs.CQ
	target  *uverbs.MR
	regions [3]atomic.Pointer[uverbs.MR]
	handle  atomic.Pointer[uverbs.AH]
	links   [4]link
	// polling is held from a poll until the reference has seen its results.
	polling sync.RWMutex
}

// link is the place of one connection after another.
type link struct {
	transport uverbs.QPType
	current   atomic.Pointer[connection]
	renewing  sync.Mutex
	// posting keeps requests out while all of them are counted, or while the QPs
	// pass from one session to the next. Closing needs no such help.
	posting sync.RWMutex
}

type connection struct {
	*session
	qps [2]*uverbs.QP
	// credits counts each end's receives that no send has claimed, since on iWARP none may lack one.
	credits [2]atomic.Int32
}

// claim reports whether a send to an end will find a receive.
func (c *connection) claim(end int) bool {
	if c.credits[end].Add(-1) >= 0 {
		return true
	}
	c.credits[end].Add(1)
	return false
}

func walk(t *testing.T, seed uint64) {
	pinned, dev := pinnedKiB(t), rdmatest.Open(t)
	w := &world{reference: reference{open: map[uint64]*request{}, tally: map[string]int{}}, dev: dev, pd: must(dev.NewPD())(t)}
	w.t, w.iWARP, w.harmless = t, rdmatest.IsIWARP(dev), harmlessOn(dev)
	ctx, stop := context.WithCancelCause(rdmatest.Context(t))
	defer stop(nil)
	newWalker := func(n uint64) *walker { return &walker{w, rand.New(rand.NewPCG(seed, n)), ctx} }
	first := newWalker(walkers)
	first.populate(t)

	var walking sync.WaitGroup
	for n := range uint64(walkers) {
		walking.Go(func() {
			for k, i := newWalker(n), 0; i < stepsEach && ctx.Err() == nil; i++ {
				if err := k.step(); err != nil {
					stop(fmt.Errorf("walker %d, step %d: %w", n, i, err))
				}
			}
		})
	}
	walking.Wait()
	check(t, context.Cause(ctx))

	first.dismantle(t)
	if got := pinnedKiB(t); got != pinned {
		t.Errorf("%d KiB are pinned at the end, want %d", got, pinned)
	}
	for _, what := range []string{"success", "failure", "message", "full queue", "region in use", "flush", "reset", "close"} {
		if w.tally[what] == 0 && (what != "reset" || !w.iWARP) {
			t.Errorf("the walk saw no %s", what)
		}
	}
	t.Log(w.tally)
}

type walker struct {
	*world
	*rand.Rand
	ctx context.Context
}

func pick[T any](k *walker, from []T) *T { return &from[k.IntN(len(from))] }

func (k *walker) populate(t *testing.T) {
	for i := range k.cqs {
		k.cqs[i] = must(k.dev.NewCQ(uverbs.CQConfig{Depth: walkCQDepth}))(t)
	}
	k.target = must(k.pd.Alloc(walkRegionSize, readWrite))(t)
	for i := range k.regions {
		k.regions[i].Store(must(k.newRegion())(t))
	}
	for i, transport := range []uverbs.QPType{uverbs.RC, uverbs.RC, uverbs.UC, uverbs.UD} {
		if transport != uverbs.UD && !k.dev.Supports(uverbs.FeatureUC) || k.iWARP {
			transport = rdmatest.Reliable(k.dev)
		}
		k.links[i].transport = transport
		check(t, k.connectAnew(&k.links[i]))
	}
	if !k.iWARP {
		k.handle.Store(must(k.newHandle())(t))
	}
}

// dismantle closes each object by itself, which fails if anything that was
// closed in use has not been released since.
func (k *walker) dismantle(t *testing.T) {
	for i := range k.links {
		c := k.links[i].current.Load()
		check(t, k.flush(c))
		check(t, errors.Join(c.qps[0].Close(), c.qps[1].Close()))
	}
	for i := range k.regions {
		check(t, k.regions[i].Load().Close())
	}
	for _, cq := range k.cqs {
		wantNoCompletion(t, cq)
		check(t, cq.Close())
	}
	if !k.iWARP {
		check(t, k.handle.Load().Close())
	}
	check(t, k.target.Close())
	eventually(t, "the PD's last user to be released", func() bool { return k.pd.Close() == nil })
}

func (k *walker) step() error {
	n := k.IntN(200)
	for _, choice := range []struct {
		weight int
		do     func() error
	}{
		{60, k.send}, {40, k.receive}, {60, k.poll}, {12, k.wait}, {8, k.drain}, {8, k.replaceRegion},
		{2, k.replaceHandle}, {2, k.resize}, {3, k.query}, {1, k.trespass}, {4, k.renew},
	} {
		n -= choice.weight
		if n < 0 {
			return choice.do()
		}
	}
	panic("the weights do not add up")
}

// unless returns err unless it matches one of allowed.
func unless(err error, allowed ...error) error {
	if slices.ContainsFunc(allowed, func(target error) bool { return errors.Is(err, target) }) {
		return nil
	}
	return err
}

func (k *walker) slice(length int) uverbs.Slice {
	offset := k.IntN(walkRegionSize - length)
	return pick(k, k.regions[:]).Load().Slice(offset, offset+length)
}

func (k *walker) send() error {
	l := pick(k, k.links[:])
	l.posting.RLock()
	defer l.posting.RUnlock()
	c, end := l.current.Load(), k.IntN(2)
	ops := map[uverbs.QPType][]uverbs.Opcode{
		uverbs.RC:  {uverbs.OpSendImm, uverbs.OpWrite, uverbs.OpRead},
		uverbs.UC:  {uverbs.OpSendImm, uverbs.OpWrite},
		uverbs.UD:  {uverbs.OpSendImm},
		uverbs.SRD: {uverbs.OpSendImm, uverbs.OpWrite, uverbs.OpRead},
	}[l.transport]
	wrs := make([]uverbs.SendWR, 1+k.IntN(3))
	for i := range wrs {
		wr := &wrs[i]
		wr.Op, wr.Remote = *pick(k, ops), k.target.Remote()
		if wr.Op == uverbs.OpSendImm && k.iWARP {
			if wr.Op = uverbs.OpSend; !c.claim(1 - end) {
				wr.Op = uverbs.OpWrite
			}
		}
		wr.To = k.destination(c.qps[1-end])
		wr.Flags = *pick(k, []uverbs.SendFlags{0, uverbs.Unsignaled})
		length := 0
		// Soft-iWARP may answer an empty read with the last request's slice (siw_activate_tx), and hang up.
		oneSlice := l.transport == uverbs.SRD && wr.Op != uverbs.OpSendImm || k.iWARP && wr.Op == uverbs.OpRead
		switch shape := k.IntN(4); {
		case shape == 1, oneSlice:
			wr.Local = k.slice(1 + k.IntN(maxSlice))
			length = wr.Local.Len()
		case shape == 0 && wr.Op != uverbs.OpRead:
			wr.Inline = make([]byte, k.IntN(min(64, k.dev.Attr().MaxInline)))
			length = len(wr.Inline)
		case shape == 2:
			wr.Local, wr.SGL = k.slice(k.IntN(maxSlice)), []uverbs.Slice{{}, k.slice(k.IntN(2) * maxSlice)}
			length = wr.Local.Len() + wr.SGL[1].Len()
		}
		wr.ID = k.expect(request{c.session, c.qps[end].Number(), wr.Op, length, wr.Flags != 0})
		wr.Imm = uint32(wr.ID)
	}
	n, err := c.qps[end].PostSend(wrs...)
	for _, refused := range wrs[n:] {
		if refused.Op == uverbs.OpSend {
			c.credits[1-end].Add(1)
		}
	}
	return k.posted(n, len(wrs), err, func(i int) uint64 { return wrs[i].ID })
}

func (k *walker) destination(qp *uverbs.QP) uverbs.Destination {
	return uverbs.Destination{AH: k.handle.Load(), QP: qp.Number(), QKey: qp.Config().QKey}
}

func (k *walker) receive() error {
	l := pick(k, k.links[:])
	l.posting.RLock()
	defer l.posting.RUnlock()
	c, header := l.current.Load(), 0
	if l.transport == uverbs.UD {
		header = uverbs.GRHLen
	}
	end := k.IntN(2)
	qp, wrs := c.qps[end], make([]uverbs.RecvWR, 1+k.IntN(3))
	for i := range wrs {
		wrs[i] = uverbs.RecvWR{ID: k.expect(request{c.session, qp.Number(), uverbs.OpRecv, header, false}), Local: k.slice(header + 2*maxSlice)}
		if k.IntN(3) == 0 {
			wrs[i].Local, wrs[i].SGL = k.slice(header+maxSlice), []uverbs.Slice{k.slice(maxSlice)}
		}
	}
	n, err := qp.PostRecv(wrs...)
	c.credits[end].Add(int32(n))
	return k.posted(n, len(wrs), err, func(i int) uint64 { return wrs[i].ID })
}

// posted accounts for a post that took n of count requests.
func (k *walker) posted(n, count int, err error, id func(int) uint64) error {
	if (n == count) != (err == nil) {
		return fmt.Errorf("%d of %d requests were posted, and the error is %q", n, count, fmt.Sprint(err))
	}
	if errors.Is(err, uverbs.ErrQueueFull) {
		k.count("full queue")
	}
	err = unless(err, uverbs.ErrQueueFull, os.ErrClosed)
	for i := n; i < count; i++ {
		err = errors.Join(err, k.withdraw(id(i)))
	}
	return err
}

// trespass has the peer fail a connection.
func (k *walker) trespass() error {
	l := &k.links[0]
	l.posting.RLock()
	defer l.posting.RUnlock()
	c, beyond := l.current.Load(), k.target.Remote()
	beyond.Addr += beyond.Len
	k.harm(c.session)
	op := uverbs.OpWrite
	if k.iWARP {
		op = uverbs.OpRead // A write would succeed as it left.
	}
	id := k.expect(request{c.session, c.qps[0].Number(), op, -1, false})
	n, err := c.qps[0].PostSend(uverbs.SendWR{ID: id, Op: op, Local: k.slice(1), Remote: beyond, To: k.destination(c.qps[1])})
	return k.posted(n, 1, err, func(int) uint64 { return id })
}

func (k *walker) gather(take func([]uverbs.Completion) (int, error)) error {
	k.polling.RLock()
	defer k.polling.RUnlock()
	wcs := make([]uverbs.Completion, 1+k.IntN(8))
	n, err := take(wcs)
	for _, wc := range wcs[:n] {
		err = errors.Join(err, k.complete(wc))
	}
	return err
}

func (k *walker) poll() error { return k.gather((*pick(k, k.cqs[:])).Poll) }

// briefly makes a call that need not ever end.
func (k *walker) briefly(call func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(k.ctx, time.Duration(k.IntN(2000))*time.Microsecond)
	defer cancel()
	return unless(call(ctx), context.DeadlineExceeded)
}

func (k *walker) wait() error {
	return k.gather(func(wcs []uverbs.Completion) (n int, err error) {
		err = k.briefly(func(ctx context.Context) (err error) {
			_, n, err = uverbs.WaitAny(ctx, k.cqs[k.IntN(2):], wcs)
			return err
		})
		return n, err
	})
}

func (k *walker) anyQP() *uverbs.QP { return *pick(k, pick(k, k.links[:]).current.Load().qps[:]) }

func (k *walker) drain() error {
	qp := k.anyQP()
	return unless(k.briefly(*pick(k, []func(context.Context) error{qp.Drain, qp.WaitRoom})), os.ErrClosed)
}

func (k *walker) query() error { return unless(errorOf(k.anyQP().Query()), os.ErrClosed) }

func (k *walker) resize() error {
	if !k.dev.Supports(uverbs.FeatureResize) {
		return nil
	}
	return (*pick(k, k.cqs[:])).Resize(walkCQDepth << k.IntN(3))
}

func (k *walker) newRegion() (*uverbs.MR, error) {
	kind := *pick(k, []uverbs.Memory{uverbs.GoMemory, uverbs.OffHeap})
	return k.pd.AllocWithOptions(walkRegionSize, uverbs.LocalWrite, uverbs.AllocOptions{Memory: kind})
}

func (k *walker) replaceRegion() error {
	mr, err := k.newRegion()
	if err != nil {
		return err
	}
	if err = pick(k, k.regions[:]).Swap(mr).Close(); errors.Is(err, uverbs.ErrInUse) {
		k.count("region in use")
		return nil
	}
	return err
}

func (k *walker) newHandle() (*uverbs.AH, error) {
	endpoint, err := k.links[len(k.links)-1].current.Load().qps[0].Endpoint()
	if err != nil {
		return nil, err
	}
	return k.pd.NewAH(endpoint.Path())
}

func (k *walker) replaceHandle() error {
	if k.iWARP {
		return nil
	}
	handle, err := k.newHandle()
	if err != nil {
		return unless(err, os.ErrClosed)
	}
	return k.handle.Swap(handle).Close()
}

// renew ends a connection in one of three ways, and puts another in its place.
func (k *walker) renew() (err error) {
	l := pick(k, k.links[:])
	l.renewing.Lock()
	defer l.renewing.Unlock()
	c, how := l.current.Load(), *pick(k, []string{"flush", "flush", "reset", "close"})
	if how == "reset" && k.iWARP {
		how = "close"
	}
	k.count(how)
	k.harm(c.session)
	if how == "close" {
		err = errors.Join(c.qps[0].Close(), c.qps[1].Close())
	}
	l.posting.Lock()
	defer l.posting.Unlock()
	if how == "flush" {
		err = k.flush(c)
	}
	switch {
	case k.iWARP: // A QP has only one connection.
		how, err = "close", errors.Join(err, c.qps[0].Close(), c.qps[1].Close())
	case how != "close":
		err = errors.Join(err, c.qps[0].Reset(), c.qps[1].Reset())
	}
	k.polling.Lock()
	k.forget(c.session)
	k.polling.Unlock()
	switch {
	case err != nil:
		return err
	case how == "close":
		return k.connectAnew(l)
	}
	k.connect(l, c.qps)
	return nil
}

// flush fails both QPs, and polls until every request that is owed a completion has had it.
func (k *walker) flush(c *connection) error {
	k.harm(c.session)
	toError := uverbs.QPChange{State: uverbs.StateError}
	err := errors.Join(c.qps[0].Modify(toError), c.qps[1].Modify(toError))
	for ; err == nil && k.owed(c.session) != 0; yield() {
		if k.ctx.Err() != nil {
			return fmt.Errorf("%d requests never completed", k.owed(c.session))
		}
		err = errors.Join(k.gather(k.cqs[0].Poll), k.gather(k.cqs[1].Poll))
	}
	return err
}

func (k *walker) connectAnew(l *link) (err error) {
	var qps [2]*uverbs.QP
	// It keeps out datagrams for a closed QP, whose number EFA may give to the next.
	qkey := uverbs.QKey(k.Int32())
	for i := range qps {
		if qps[i], err = k.pd.NewQP(uverbs.QPConfig{
			Type: l.transport, QKey: qkey, SendCQ: *pick(k, k.cqs[:]), RecvCQ: *pick(k, k.cqs[:]),
			SendDepth: 1 + k.IntN(walkDepth), RecvDepth: 1 + k.IntN(walkDepth),
		}); err != nil {
			return err
		}
	}
	k.connect(l, qps)
	return nil
}

func (k *walker) connect(l *link, qps [2]*uverbs.QP) {
	rdmatest.Connect(k.t, qps[0], qps[1], patienceOf(k.dev))
	l.current.Store(&connection{session: &session{undelivered: map[message]int{}}, qps: qps})
}
