package rdmanet

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"syscall"
	"testing"
)

// The layout is struct rs_conn_data's, padded as a connection request is.
const sampleGreeting = "01" + "02" + "0180" + "000000" + "00" +
	"00007f0000001000" + "00000203" + "00000002" +
	"00007f0000020000" + "00000304" + "00010000" + "00000000000000000000000000000000"

func TestGreetingLayout(t *testing.T) {
	wire, _ := hex.DecodeString(sampleGreeting)
	want := greeting{Version: 1, Flags: 2, Credits: 384, Slots: span{0x7f0000001000, 0x203, 2}, Buffer: span{0x7f0000020000, 0x304, 65536}}
	if got, err := decodeGreeting(wire); got != want || err != nil {
		t.Errorf("decoded %+v, %v", got, err)
	}
	if got := want.encode(); !bytes.Equal(got, wire[:40]) {
		t.Errorf("encoded %x", got)
	}
}

func wantViolation(t *testing.T, err error) {
	t.Helper()
	if !errors.Is(err, syscall.EPROTO) {
		t.Fatalf("%v does not match EPROTO", err)
	}
}

func FuzzGreeting(f *testing.F) {
	wire, _ := hex.DecodeString(sampleGreeting)
	f.Add(wire)
	f.Add(wire[:39])
	f.Fuzz(func(t *testing.T, wire []byte) {
		g, err := decodeGreeting(wire)
		if err != nil {
			wantViolation(t, err)
			return
		}
		if again, err := decodeGreeting(g.encode()); again != g || err != nil {
			t.Errorf("%+v came back as %+v, %v", g, again, err)
		}
		if a := newAllowance(g); a.room() == 0 {
			t.Errorf("%+v lets nothing be sent", g)
		}
	})
}

func FuzzSpan(f *testing.F) {
	f.Add(uint64(0x1000), uint64(0x203_00010000))
	f.Add(uint64(math.MaxUint64), uint64(1))
	f.Fuzz(func(t *testing.T, first, second uint64) {
		wire := [spanSize]byte(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, first), second))
		for _, order := range []binary.ByteOrder{binary.BigEndian, binary.LittleEndian} {
			s, err := decodeSpan(&wire, order)
			if err != nil {
				wantViolation(t, err)
				continue
			}
			var again [spanSize]byte
			s.encode(&again, order)
			if again != wire || s.Addr+uint64(s.Len) <= s.Addr {
				t.Errorf("%x became %+v, and then %x", wire, s, again)
			}
		}
	})
}

// Whatever messages come, and however they are read, the accounts stay within the buffer.
func FuzzMessages(f *testing.F) {
	type step struct {
		Message       message
		Length, Local uint16
		Slot          [spanSize]byte
	}
	slot := [spanSize]byte{0: 1, 12: 1, 15: 1}
	seed, _ := binary.Append(nil, binary.BigEndian, []step{
		{2048, 2048, 100, slot}, {kindGrant | 9, spanSize, 4000, slot}, {2000, 2000, 1, slot},
		{messageRecall, 0, 2, slot}, {messageReturn, 0, 3, slot}, {messageShutdown, 0, 0, slot}, {1, 1, 0, slot},
	})
	f.Add(seed)
	f.Fuzz(func(t *testing.T, script []byte) {
		c := newConn(Config{ReadBuffer: 3*maxLanding + 1, QueueDepth: minDepth})
		c.allowance, c.peer.Flags = newAllowance(greeting{Credits: 8, Buffer: span{Len: 100}}), flagNative
		c.landingBytes, c.slotBytes = make([]byte, maxLanding), make([]byte, slotCount*spanSize)
		// With no device, the buffer must not be found to have become busy.
		c.readBuffer.carried = busyBytes
		c.in.promise(false)
		for s, steps := (step{}), bytes.NewReader(script); binary.Read(steps, binary.BigEndian, &s) == nil; {
			copy(c.slotBytes, bytes.Repeat(s.Slot[:], slotCount))
			c.recalled = s.Local%3 == 0
			if err := c.receive(s.Message, int(s.Length)); err != nil {
				wantViolation(t, err)
				return
			}
			c.in.consume(min(int(s.Local), c.in.buffered))
			if direct := s.Local%2 == 0; c.in.canPromise(direct) {
				o := c.in.promise(direct)
				if end := o.offset + o.left; o.left == 0 || end > c.in.size || !direct && end > maxLanding {
					t.Fatalf("offered %+v", o)
				}
			}
			if in := c.in; min(in.start, in.buffered, in.promised) < 0 || in.start >= in.size || in.buffered+in.promised > in.size {
				t.Fatalf("the inbox is %+v", in)
			}
			if n := min(uint32(s.Local), c.allowance.room()); n > 0 {
				if taken := c.allowance.take(n); taken.check(1) != nil {
					t.Fatalf("wrote to %+v", taken)
				}
			}
		}
	})
}

// Sequence numbers have 16 bits, so a long stream wraps them many times.
func TestCreditsNeverRunOutForGood(t *testing.T) {
	for _, depth := range []int{minDepth, minDepth + 1, 25, defaultDepth, maxDepth} {
		in := newInbox(maxBuffer, depth)
		a := newAllowance(greeting{Credits: in.window, Buffer: span{Len: uint32(in.promise(true).left)}})
		for sent := 0; sent < 200_000; {
			burst := 0
			for ; a.room() > 0; burst++ {
				a.take(1)
				if err := in.arrive(kindData|1, 1, nil, nil); err != nil {
					t.Fatal(err)
				}
			}
			sent += burst
			if burst > depth-controlReserve || !in.owesCredits() {
				t.Fatalf("depth %d: stuck after %d messages, %d of them at once", depth, sent, burst)
			}
			if err := a.renew(in.grant()); err != nil {
				t.Fatal(err)
			}
		}
	}
}

// librdmacm counts a message when it is read, renews credits after half its queue,
// and does not cut the sum to 16 bits. An idle one reposts no receives.
func TestCreditsFromLibrdmacmWrap(t *testing.T) {
	for _, queue := range []uint16{16, 17, 33, 384, 32768, 65534} {
		a := newAllowance(greeting{Credits: queue, Buffer: span{Len: math.MaxUint32}})
		for read, renewAt := 0, int(queue/2); read < 200_000; renewAt = read + int(queue/2) {
			burst := 0
			for ; a.room() > 0 && burst <= int(queue); burst++ {
				a.take(1)
			}
			read += burst
			if read < renewAt || burst > int(queue)-controlReserve {
				t.Fatalf("queue %d: %d messages at once, after %d", queue, burst, read-burst)
			}
			if err := a.renew(kindGrant | message(read%(1<<16)+int(queue))); err != nil {
				t.Fatal(err)
			}
		}
	}
}

// The figures are those of docs/rdmanet.md. Tests of timeouts set their own.
func TestDefaults(t *testing.T) {
	var c Config
	if err := c.complete(); err != nil {
		t.Fatal(err)
	}
	if got := fmt.Sprint(c.KeepAlive, c.Linger, c.HandshakeTimeout, c.MaxPending, c.CM.Retries, c.CM.RNRRetries, c.CM.AckTimeout); got != "5s 10s 30s 64 7 7 468.75ms" {
		t.Errorf("got %s", got)
	}
}

// The counters start just short of wrapping.
func TestFullOutboxAwaitsACompletion(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for range 100 {
		start := mark{math.MaxUint32 - 100, math.MaxUint32 - 10_000}
		o := outbox{depth: (minDepth-1)/2 + random.Uint32N(17), size: minBuffer + random.Uint32N(9), posted: start, signaled: start, acked: start}
		var coming []mark
		for longest := uint32(1) << random.IntN(14); o.posted.requests != 1000; {
			n := min(1+random.Uint32N(longest), o.room(false))
			switch {
			case o.next+n > o.size, o.posted.bytes+n-o.acked.bytes > o.size, o.outstanding() > o.depth-controlSlots:
				t.Fatalf("%+v has room for %d bytes", o, n)
			case n > 0:
				if o.add(n, false) {
					coming = append(coming, o.posted)
				}
			case len(coming) == 0:
				t.Fatalf("%+v is full, and no completion is coming", o)
			default:
				o.ack(markOf(coming[0].id()), true)
				coming = coming[1:]
			}
		}
	}
}
