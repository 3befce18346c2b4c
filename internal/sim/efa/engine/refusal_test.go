package engine

import (
	"errors"
	"slices"
	"testing"
)

// Statuses are the numbers of enum efa_io_comp_status.
func TestFailedRequests(t *testing.T) {
	for name, c := range map[string]struct {
		request  func(a, b *end) wqe
		sender   byte
		receiver []byte
	}{
		"good send":             {func(a, _ *end) wqe { return a.send(100) }, 0, []byte{0}},
		"send without a buffer": {func(a, _ *end) wqe { return a.send(0).with16(6, 0) }, 0, []byte{0}},
		"good read":             {func(a, _ *end) wqe { return a.read(regionSize) }, 0, nil},
		"good write":            {func(a, _ *end) wqe { return a.write(regionSize) }, 0, nil},

		"unknown opcode":      {func(a, _ *end) wqe { return a.read(1).with8(2, 0x83) }, 3, nil},
		"inline write":        {func(a, _ *end) wqe { return a.write(1).with8(2, 0xa2) }, 3, nil},
		"read with immediate": {func(a, _ *end) wqe { return a.read(1).with8(2, 0x91) }, 3, nil},
		"no such handle":      {func(a, _ *end) wqe { return a.send(1).with16(12, 77) }, 4, nil},
		"handle of another PD": {func(a, b *end) wqe {
			ah, _ := a.CreateAH(a.otherPD(), b.config.GID)
			return a.send(1).with16(12, uint16(ah))
		}, 4, nil},

		"empty buffer without a key": {func(a, _ *end) wqe { return a.send(0).with32(36, 0) }, 5, nil},
		"before the region":          {func(a, _ *end) wqe { return a.send(1).with32(40, start-1) }, 5, nil},
		"past the region":            {func(a, _ *end) wqe { return a.send(2).with32(40, start+regionSize-1) }, 5, nil},
		"key of another PD": {func(a, _ *end) wqe {
			key, _ := a.register(a.otherPD(), 0)
			return a.send(1).with32(36, key)
		}, 5, nil},
		"read into a read-only region": {func(a, _ *end) wqe {
			key, _ := a.register(a.pd, 0)
			return a.read(1).with32(52, key)
		}, 5, nil},

		"over the MTU":          {func(a, _ *end) wqe { return a.send(8929) }, 6, nil},
		"33 bytes inline":       {func(a, _ *end) wqe { return a.send(0).with8(2, 0xa0).with16(6, 33) }, 6, nil},
		"three buffers":         {func(a, _ *end) wqe { return a.send(1).with16(6, 3) }, 6, nil},
		"write without a slice": {func(a, _ *end) wqe { return a.write(0).with16(6, 0) }, 6, nil},
		"lengths differ":        {func(a, _ *end) wqe { return a.read(2).with32(32, 1) }, 6, nil},
		"over 1 GiB":            {func(a, _ *end) wqe { return a.read(1<<30 + 1) }, 6, nil},

		"local key for the remote":  {func(a, b *end) wqe { return a.read(1).with32(36, b.localKey) }, 7, nil},
		"empty write without a key": {func(a, _ *end) wqe { return a.write(0).with32(36, 0) }, 7, nil},
		"past the remote region":    {func(a, _ *end) wqe { return a.write(regionSize).with32(40, start+1) }, 7, nil},
		"no right to read": {func(a, b *end) wqe {
			_, key := b.register(b.pd, LocalWrite|RemoteWrite)
			return a.read(1).with32(36, key)
		}, 7, nil},
		"receive's region is gone": {func(a, b *end) wqe { b.must(b.Deregister(b.localKey)); return a.send(1) }, 8, []byte{5}},

		"no such QP":        {func(a, _ *end) wqe { return a.send(1).with16(4, MaxQPs) }, 9, nil},
		"wrong Q_Key":       {func(a, _ *end) wqe { return a.send(1).with32(16, qkey+1) }, 9, nil},
		"peer is not ready": {func(a, b *end) wqe { b.move(StateReset, StateInit); return a.send(1) }, 9, nil},
		"peer is UD": {func(a, b *end) wqe {
			b.qp, _ = b.CreateQP(b.qpConfig(UD))
			b.move(StateInit, StateRTR)
			return a.send(1)
		}, 9, nil},
		"receive too short":  {func(a, _ *end) wqe { return a.send(101) }, 11, []byte{6}},
		"peer has no handle": {func(a, b *end) wqe { b.must(b.DestroyAH(b.pd, b.ah)); return a.read(1) }, 14, nil},
		"peer is isolated":   {func(a, b *end) wqe { b.SetIsolated(true); return a.send(1) }, 15, nil},
		"peer has gone": {func(a, b *end) wqe {
			a.post(a.read(1))
			a.expectSends(0)
			b.Close()
			return a.send(1)
		}, 13, nil},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, SRD, 0, func(t *testing.T, a, b *end) {
				b.receive(100)
				a.post(c.request(a, b))
				a.expectSends(c.sender)
				b.expectReceives(c.receiver...)
				if got, _ := a.QueryQP(a.qp.Number); got.State != StateRTS {
					t.Errorf("the sender is in state %d", got.State)
				}
			})
		})
	}
}

func TestUDHearsNothing(t *testing.T) {
	run(t, UD, 0, func(t *testing.T, a, b *end) {
		a.post(a.send(1))
		b.receive(40)
		a.post(a.send(1).with32(16, qkey+1), a.send(1), a.read(1))
		a.expectSends(0, 0, 0, 3)
		b.expectReceives(6) // the header took all the room
		if got := b.Counters().Dropped; got != 2 {
			t.Errorf("%d were dropped, want 2", got)
		}
	})
}

func TestFaults(t *testing.T) {
	word := make([]byte, 4)
	posts := func(change func(wqe) wqe) func(*end) { return func(a *end) { a.post(change(a.send(1))) } }
	describes := func(controls ...uint32) func(*end) {
		return func(a *end) {
			for _, control := range controls {
				a.describe(1, control)
			}
			a.announce()
		}
	}
	for _, c := range []struct {
		want    string
		mistake func(a *end)
	}{
		{"outside the ring", func(a *end) { a.WriteSendQueue(a.qp.Number, -4, word) }},
		{"outside the ring", func(a *end) { a.WriteSendQueue(a.qp.Number, depth*64, word) }},
		{"not whole words", func(a *end) { a.WriteSendQueue(a.qp.Number, 2, word) }},
		{"not whole words", func(a *end) { a.WriteSendQueue(a.qp.Number, 0, word[:1]) }},
		{"written twice", func(a *end) { a.stage(a.send(1)); a.WriteSendQueue(a.qp.Number, 60, word) }},
		{"beyond the 16 entries", func(a *end) { a.post(slices.Repeat([]wqe{a.send(1)}, 17)...) }},
		{"entry 0 is not wholly written", func(a *end) { w := a.send(1); a.WriteSendQueue(a.qp.Number, 0, w[:56]); a.RingSend(a.qp.Number, 1) }},
		{"entry 1 is written but not announced", func(a *end) { a.stage(a.send(1)); a.stage(a.send(1)); a.RingSend(a.qp.Number, 1) }},
		{"17 entries at once", func(a *end) { a.RingSend(a.qp.Number, 17) }},
		{"more than 16 bits", func(a *end) { a.RingSend(a.qp.Number, 1<<16) }},
		{"not ready to send", func(a *end) { a.move(StateReset, StateInit, StateRTR); a.post(a.send(1)) }},
		{"more requests outstanding", func(a *end) {
			for range depth + 1 {
				a.post(a.send(1))
			}
		}},
		{"wrong phase", posts(func(w wqe) wqe { return w.with8(3, 0x1d) })},
		{"has flags 0xc80", posts(func(w wqe) wqe { return w.with8(3, 0x0c) })}, // unsignalled
		{"has flags 0x1cc0", posts(func(w wqe) wqe { return w.with8(2, 0xc0) })},
		{"reserved bits", posts(func(w wqe) wqe { return w.with8(31, 1) })},
		{"reserved bits", posts(func(w wqe) wqe { return w.with8(15, 1) })},
		{"reserved bits", func(a *end) { a.post(a.send(1).with32(36, a.rkey)) }},
		{"reserved bits", func(a *end) { a.post(a.read(1).with32(52, a.rkey)) }},

		{"more than 16 bits", func(a *end) { a.RingReceive(a.qp.Number, 1<<16) }},
		{"in reset", func(a *end) { a.move(StateReset); a.receive(1) }},
		{"more descriptors outstanding", func(a *end) { a.RingReceive(a.qp.Number, 2*depth+1) }},
		{"more receives outstanding", describes(slices.Repeat([]uint32{first | last}, depth+1)...)},
		{"does not end a receive", describes(first)},
		{"descriptor 0 has flags", describes(last)},
		{"descriptor 1 has flags", describes(first, first|last)},
		{"descriptor 0 has flags", describes(first | last | 1<<24)},
		{"more than 3 descriptors", describes(first, 0, 0, last)},

		{"consumer index 1", func(a *end) { a.RingCQ(a.cq, 1) }},
		{"consumer index 0", func(a *end) { a.post(a.read(1)); wait(); a.RingCQ(a.cq, 1); a.RingCQ(a.cq, 0) }},
		{"reserved bits", func(a *end) { a.RingCQ(a.cq, 1<<16) }},
		{"sequence number 1 after 0", func(a *end) { a.RingCQ(a.cq, 1<<31|1<<29) }},
		{"has no doorbell", func(a *end) {
			cq, _ := a.CreateCQ(CQConfig{Depth: 1, EntrySize: 16})
			a.RingCQ(cq, 0)
		}},
		{"outside memory", func(a *end) {
			key, _, _ := a.Register(RegionConfig{PD: a.pd, Start: start, Length: 1, PageShift: 12, Pages: []uint64{1 << 30}})
			a.post(a.write(1).with32(52, key))
			wait()
		}},
	} {
		t.Run(c.want, func(t *testing.T) {
			run(t, SRD, 0, func(_ *testing.T, a, _ *end) {
				c.mistake(a)
				a.expectFault(c.want)
			})
		})
	}
}

func TestRefusedControl(t *testing.T) {
	qp := func(change func(*QPConfig)) func(*end) error {
		return func(a *end) error {
			c := a.qpConfig(SRD)
			change(&c)
			_, err := a.CreateQP(c)
			return err
		}
	}
	cq := func(change func(*CQConfig)) func(*end) error {
		return func(a *end) error {
			c := a.cqConfig()
			change(&c)
			_, err := a.CreateCQ(c)
			return err
		}
	}
	region := func(change func(*RegionConfig)) func(*end) error {
		return func(a *end) error {
			c := a.regionConfig()
			change(&c)
			_, _, err := a.Register(c)
			return err
		}
	}
	modify := func(c Change) func(*end) error { return func(a *end) error { return a.ModifyQP(a.qp.Number, c) } }
	for name, c := range map[string]struct {
		call func(a *end) error
		want error
	}{
		"transport":           {qp(func(c *QPConfig) { c.Transport = 3 }), ErrParameter},
		"short send ring":     {qp(func(c *QPConfig) { c.SendRing, c.SendDepth = 16*64, 16 }), ErrParameter},
		"long send ring":      {qp(func(c *QPConfig) { c.SendRing, c.SendDepth = 4096*64, 4096 }), ErrParameter},
		"uneven send ring":    {qp(func(c *QPConfig) { c.SendRing, c.SendDepth = 48*64, 48 }), ErrParameter},
		"wide send entries":   {qp(func(c *QPConfig) { c.SendRing *= 2 }), ErrParameter},
		"uneven receive ring": {qp(func(c *QPConfig) { c.ReceiveRing = 48 * 16 }), ErrParameter},
		"short receive ring":  {qp(func(c *QPConfig) { c.ReceiveRing /= 4 }), ErrParameter},
		"ring outside memory": {qp(func(c *QPConfig) { c.ReceiveAddress = 1 << 30 }), ErrParameter},
		"QP without a CQ":     {qp(func(c *QPConfig) { c.ReceiveCQ++ }), ErrNoObject},
		"too many QPs": {func(a *end) error {
			for range MaxQPs - 1 {
				a.must(qp(func(*QPConfig) {})(a))
			}
			return qp(func(*QPConfig) {})(a)
		}, ErrLimit},

		"uneven CQ":                {cq(func(c *CQConfig) { c.Depth = 3 }), ErrParameter},
		"sources in short entries": {cq(func(c *CQConfig) { c.EntrySize = 16 }), ErrParameter},
		"CQ outside memory":        {cq(func(c *CQConfig) { c.Depth = 1024 }), ErrParameter},

		"empty region":     {region(func(c *RegionConfig) { c.Length, c.Pages = 0, nil }), ErrParameter},
		"atomic right":     {region(func(c *RegionConfig) { c.Access = 8 }), ErrParameter},
		"too few pages":    {region(func(c *RegionConfig) { c.Start++ }), ErrParameter},
		"unaligned page":   {region(func(c *RegionConfig) { c.Pages[1]++ }), ErrParameter},
		"deregister twice": {func(a *end) error { a.must(a.Deregister(a.localKey)); return a.Deregister(a.localKey) }, ErrNoObject},

		"back to RTR":         {modify(Change{To: new(StateRTR)}), ErrParameter},
		"wrong current state": {modify(Change{From: new(StateRTR), To: new(StateRTS)}), ErrParameter},
		"eight retries":       {modify(Change{RNRRetry: new(uint8(8))}), ErrParameter},

		"unknown GID":          {func(a *end) error { _, err := a.CreateAH(a.pd, GID{}); return err }, ErrParameter},
		"handle of another PD": {func(a *end) error { return a.DestroyAH(a.otherPD(), a.ah) }, ErrParameter},
		"PD in use":            {func(a *end) error { return a.FreePD(a.pd) }, ErrInUse},
		"CQ in use":            {func(a *end) error { return a.DestroyCQ(a.cq) }, ErrInUse},
	} {
		t.Run(name, func(t *testing.T) {
			run(t, SRD, 0, func(t *testing.T, a, _ *end) {
				if err := c.call(a); !errors.Is(err, c.want) {
					t.Errorf("got %v, want %v", err, c.want)
				}
			})
		})
	}
}
