package pool_test

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/pool"
	"github.com/goverbs/goverbs/uverbs"
	"github.com/goverbs/goverbs/uverbs/uverbstest"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, target error, says string) {
	t.Helper()
	if !errors.Is(err, target) || !strings.Contains(err.Error(), says) {
		t.Errorf("got error %v, want %v with %q", err, target, says)
	}
}

func wantPanic(t *testing.T, target error, call func()) {
	t.Helper()
	defer func() {
		t.Helper()
		err, _ := recover().(error)
		wantError(t, err, target, "pool")
	}()
	call()
}

// newPDs returns PDs of as many simulated adapters.
func newPDs(t *testing.T, count int) (pds []*uverbs.PD) {
	fabric := uverbstest.NewFabric(uverbstest.Config{})
	t.Cleanup(fabric.Close)
	for range count {
		dev, err := uverbs.Open(fabric.NewAdapter().Name())
		check(t, err)
		t.Cleanup(func() { check(t, dev.Close()) })
		pd, err := dev.NewPD()
		check(t, err)
		pds = append(pds, pd)
	}
	return pds
}

func newPool(t *testing.T, config pool.Config, pds ...*uverbs.PD) *pool.Pool {
	t.Helper()
	p, err := pool.New(config, pds...)
	check(t, err)
	return p
}

func alloc(t *testing.T, p *pool.Pool, size int) pool.Block {
	t.Helper()
	block, err := p.Alloc(size)
	check(t, err)
	return block
}

func TestBlockServesEveryPD(t *testing.T) {
	pds := newPDs(t, 3)
	p := newPool(t, pool.Config{Access: uverbs.RemoteWrite, Limit: 1 << 16}, pds[:2]...)
	from, to := alloc(t, p, 5), alloc(t, p, 5)
	var qps [2]*uverbs.QP
	var ends [2]uverbs.Endpoint
	for i := range qps {
		cq, err := pds[i].Device().NewCQ(uverbs.CQConfig{})
		check(t, err)
		qps[i], err = pds[i].NewQP(uverbs.QPConfig{SendCQ: cq})
		check(t, err)
		ends[i], err = qps[i].Endpoint()
		check(t, err)
	}
	check(t, errors.Join(qps[0].Connect(ends[1]), qps[1].Connect(ends[0])))
	for i, qp := range qps {
		copy(from.Bytes(), fmt.Sprint("pd ", i, "!"))
		check(t, qp.Write(0, from.SliceFor(pds[i]), to.SliceFor(pds[1-i]).Remote()))
		_, err := qp.SendCQ().Next(t.Context())
		check(t, err)
		if !bytes.Equal(to.Bytes(), from.Bytes()) {
			t.Errorf("wrote %q, got %q", from.Bytes(), to.Bytes())
		}
	}
	wantPanic(t, syscall.EINVAL, func() { from.SliceFor(pds[2]) })
}

func TestGrowthStopsAtTheLimit(t *testing.T) {
	p := newPool(t, pool.Config{Limit: 7000, RegionSize: 3072}, newPDs(t, 1)...)
	for _, step := range []struct {
		size, registered, inUse int
		err                     error
	}{
		{1025, 3072, 2048, nil}, {1024, 3072, 3072, nil}, {2048, 6144, 5120, nil},
		{2048, 6144, 5120, pool.ErrExhausted}, {1000, 6144, 6144, nil}, {513, 6144, 6144, pool.ErrExhausted},
		{1, 7000, 6208, nil}, {512, 7000, 6720, nil}, {256, 7000, 6976, nil}, {1, 7000, 6976, pool.ErrExhausted},
		{2049, 7000, 6976, syscall.EINVAL}, {0, 7000, 6976, syscall.EINVAL}, {math.MinInt, 7000, 6976, syscall.EINVAL}, {math.MaxInt, 7000, 6976, syscall.EINVAL},
	} {
		_, err := p.Alloc(step.size)
		if stats := p.Stats(); !errors.Is(err, step.err) || stats.Registered != step.registered || stats.InUse != step.inUse {
			t.Fatalf("%+v gave %v and %+v", step, err, stats)
		}
	}
}

func TestBadConfigLeavesNothing(t *testing.T) {
	pds := newPDs(t, 2)
	for says, config := range map[string]pool.Config{
		"Limit is 0": {}, "Limit is -1": {Limit: -1}, "RegionSize is 200": {Limit: 100, RegionSize: 200},
		"RegionSize is -64": {Limit: 100, RegionSize: -64}, "kind of memory": {Limit: 100, Memory: 9},
		"multiples of 2 MiB": {Limit: 4 << 20, RegionSize: 64 << 10, Memory: uverbs.HugePages},
	} {
		_, err := pool.New(config, pds[0])
		wantError(t, err, syscall.EINVAL, says)
	}
	_, err := pool.New(pool.Config{Limit: 100})
	wantError(t, err, syscall.EINVAL, "one PD")
	check(t, pds[1].Close())
	_, err = pool.New(pool.Config{Limit: 100}, pds...)
	wantError(t, err, os.ErrClosed, "")
	check(t, pds[0].Close())
}

func TestStaleBlockIsCaught(t *testing.T) {
	p := newPool(t, pool.Config{Limit: 4096}, newPDs(t, 1)...)
	stale := alloc(t, p, 100)
	check(t, stale.Free())
	for _, size := range []int{100, 64, 4096} {
		successor := alloc(t, p, size)
		wantError(t, stale.Free(), pool.ErrFreed, "")
		wantPanic(t, pool.ErrFreed, func() { stale.Bytes() })
		check(t, successor.Free())
	}
	check(t, pool.Block{}.Free())
}

func TestCloseWaitsForTheLastBlock(t *testing.T) {
	pds := newPDs(t, 2)
	p := newPool(t, pool.Config{Limit: 4096, Memory: uverbs.OffHeap}, pds...)
	block := alloc(t, p, 4096)
	wantError(t, p.Close(), uverbs.ErrInUse, "1 blocks")
	_, err := p.Alloc(1)
	wantError(t, err, os.ErrClosed, "")
	clear(block.Bytes())
	check(t, block.Free())
	check(t, errors.Join(pds[0].Close(), pds[1].Close(), p.Close()))
}

func TestRandomBlocksNeverOverlap(t *testing.T) {
	const limit, regionSize = 1 << 18, 1 << 16
	p := newPool(t, pool.Config{Limit: limit, RegionSize: regionSize}, newPDs(t, 1)...)
	var all sync.WaitGroup
	for seed := range uint64(4) {
		all.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			var held []pool.Block
			free := func(i int) {
				block := held[i]
				mark := byte(block.Slice().Remote().Addr>>6) + byte(seed)
				if bytes.Count(block.Bytes(), []byte{mark}) != block.Len() || block.Free() != nil {
					t.Errorf("a %v was overwritten", block)
				}
				held = slices.Delete(held, i, i+1)
			}
			for range 2000 {
				block, err := p.Alloc(1 + random.IntN(1<<random.IntN(15)))
				if err == nil {
					address := block.Slice().Remote().Addr
					if address%64 != 0 {
						t.Errorf("a block is at %#x", address)
					}
					copy(block.Bytes(), bytes.Repeat([]byte{byte(address>>6) + byte(seed)}, block.Len()))
					held = append(held, block)
				}
				for len(held) > 0 && random.IntN(100) < 45 {
					free(random.IntN(len(held)))
				}
			}
			for len(held) > 0 {
				free(0)
			}
		})
	}
	all.Wait()
	// Every piece has joined its neighbours again.
	for range limit / regionSize {
		alloc(t, p, regionSize)
	}
}

func TestWarmPoolDoesNotAllocate(t *testing.T) {
	p := newPool(t, pool.Config{Limit: 1 << 20}, newPDs(t, 1)...)
	rdmatest.NoAllocation(t, func() {
		small, large := alloc(t, p, 1), alloc(t, p, 5000)
		check(t, small.Free())
		check(t, large.Free())
	})
}
