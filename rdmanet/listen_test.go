package rdmanet_test

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/rdmanet"
	"github.com/goverbs/goverbs/uverbs"
)

func TestAddresses(t *testing.T) {
	ips := map[string]netip.Addr{}
	for _, host := range hosts(t) {
		ips[host] = testenv.Addr(t)
	}
	if testenv.Addr(t) == netip.MustParseAddr("192.0.2.1") && testenv.Guest(t) != "" {
		ips["fd00:4791::1"] = netip.MustParseAddr("fd00:4791::1")
	}
	for host, ip := range ips {
		t.Run("host="+host, func(t *testing.T) {
			l := must(rdmanet.Listen(net.JoinHostPort(host, "0")))(t)
			defer l.Close()
			address := netip.AddrPortFrom(ip, l.Addr().(*net.TCPAddr).AddrPort().Port()).String()
			a, b := own(t, must(rdmanet.Dial(rdmatest.Context(t), address))(t)), accept(t, l)
			got := fmt.Sprint(a.RemoteAddr(), b.LocalAddr(), a.LocalAddr())
			if want := fmt.Sprint(address, " ", address, " ", b.RemoteAddr()); got != want {
				t.Errorf("the addresses are %s, want %s", got, want)
			}
			if got, want := fmt.Sprintf("%v, %+v", l, a), fmt.Sprintf("listener at %v, stream from %v to %s", l.Addr(), b.RemoteAddr(), address); got != want {
				t.Errorf("they print as %q, want %q", got, want)
			}
			wantError(t, errorOf(rdmanet.Listen(address)), syscall.EADDRINUSE)
		})
	}
}

func TestListenerClose(t *testing.T) {
	l := listen(t, smallest)
	address := l.Addr().String()
	a, b := dial(t, smallest, address), accept(t, l)
	unaccepted := dial(t, smallest, address)
	// This needs the second half of the buffer, which is offered after the handshake.
	check(t, send(unaccepted, smallest.ReadBuffer))
	check(t, l.Close())

	wantError(t, readError(unaccepted), syscall.ECONNRESET)
	check(t, send(a, 10))
	check(t, receive(b, 10))
	wantError(t, errorOf(l.Accept()), net.ErrClosed)
	wantError(t, l.Close(), net.ErrClosed)
	wantError(t, errorOf(smallest.Dial(rdmatest.Context(t), address)), syscall.ECONNREFUSED, address)

	l = listen(t, smallest)
	waiting := background(t, func() error { return errorOf(l.Accept()) })
	check(t, l.Close())
	wantError(t, waiting(), net.ErrClosed)
}

func TestPendingConnectionsAreBounded(t *testing.T) {
	config := smallest
	config.MaxPending = 2
	l := listen(t, config)
	address := l.Addr().String()
	dial(t, smallest, address)
	dial(t, smallest, address)

	ctx, cancel := context.WithTimeout(t.Context(), 300*time.Millisecond)
	defer cancel()
	wantTimeout(t, errorOf(smallest.Dial(ctx, address)), context.DeadlineExceeded)

	accept(t, l)
	accept(t, l)
	a, b := dial(t, smallest, address), accept(t, l)
	if b.RemoteAddr().String() != a.LocalAddr().String() { // As with TCP, iWARP cannot withdraw a request.
		wantError(t, readError(b), syscall.ECONNRESET)
		b = accept(t, l)
	}
	check(t, send(a, 10))
	check(t, receive(b, 10))
}

// Being dropped at the right moment cannot be arranged, so a verb fails with its error.
func TestAbortedDialIsRepeated(t *testing.T) {
	pair(t, smallest) // This keeps the device open.
	l := listen(t, smallest)
	var aborted atomic.Bool
	defer sys.InjectFaults(func(call sys.Call) error {
		if call == "ioctl" && aborted.CompareAndSwap(false, true) {
			return syscall.ECONNABORTED
		}
		return nil
	})()
	wantServed(t, l)
}

func TestCanceledDial(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	wantError(t, errorOf(rdmanet.Dial(ctx, listen(t, smallest).Addr().String())), context.Canceled)
}

func TestSettingsBeyondTheDevice(t *testing.T) {
	for _, host := range hosts(t) {
		address := net.JoinHostPort(host, "0")
		wantError(t, errorOf(rdmanet.Config{CM: cm.Options{ReadDepth: 255}}.Listen(address)), syscall.EINVAL, "ReadDepth")
		if !rdmatest.IsIWARP(rdmatest.Open(t)) { // Soft-iWARP grants any.
			wantError(t, errorOf(rdmanet.Config{QueueDepth: 32768}.Listen(address)), syscall.EINVAL, "QueueDepth")
		}
	}
}

// Each verb of a handshake fails in turn. The dialer uses none.
func TestAcceptReportsOurOwnFailures(t *testing.T) {
	notOnIWARP(t)
	pair(t, smallest) // This keeps the device open.
	l := listen(t, smallest)
	var last error
	for n := int32(1); ; n++ {
		var calls atomic.Int32
		restore := sys.InjectFaults(func(call sys.Call) error {
			if call == "ioctl" && calls.Add(1) == n {
				return syscall.EIO
			}
			return nil
		})
		answer := ask(t, l)(cmid.Rejected, cmid.ConnectResponse)
		restore()
		if calls.Load() < n {
			break
		}
		if answer == cmid.Rejected {
			last = background(t, func() error { return errorOf(l.Accept()) })()
			wantError(t, last, syscall.EIO)
			if !temporary(last) {
				t.Errorf("%v is not temporary", last)
			}
		}
	}
	wantError(t, last, syscall.EIO, "cm: accept")
	wantServed(t, l)
}

// A bad Config is refused before the address is looked at, on any machine.
func TestBadConfig(t *testing.T) {
	for want, config := range map[string]rdmanet.Config{
		"ReadBuffer is 4095, below the minimum of 4096":         {ReadBuffer: 4095},
		"ReadBuffer is 268435457, above the limit of 268435456": {ReadBuffer: 256<<20 + 1},
		"WriteBuffer is -1, below the minimum of 4096":          {WriteBuffer: -1},
		"QueueDepth is 15, below the minimum of 16":             {QueueDepth: 15},
		"QueueDepth is 32769, above the limit of 32768":         {QueueDepth: 32769},
		"HandshakeTimeout is -1s, below the minimum of 0s":      {HandshakeTimeout: -time.Second},
		"MaxPending is -1, below the minimum of 1":              {MaxPending: -1},
		"CM.QP is set": {CM: cm.Options{QP: uverbs.QPConfig{SendDepth: 1}}},
	} {
		conn, err := config.Dial(t.Context(), "")
		wantError(t, err, syscall.EINVAL, want)
		l, err := config.Listen("")
		wantError(t, err, syscall.EINVAL, want)
		if conn != nil || l != nil {
			t.Errorf("got %v and %v with the errors", conn, l)
		}
	}
}
