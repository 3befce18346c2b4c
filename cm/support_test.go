package cm_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/netif"
	"github.com/goverbs/goverbs/internal/rig/rdmatest"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// No name in these tests may reach a name server.
func TestMain(m *testing.M) {
	net.DefaultResolver = &net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return nil, errors.New("these tests have no name server")
	}}
	rdmatest.Main(m, rdmatest.RoCE, rdmatest.InfiniBand)
}

var (
	check   = rdmatest.Check
	patient = rdmatest.Context
)

func must[T any](value T, err error) func(testing.TB) T { return rdmatest.Must(value, err) }

func errorOf[T any](_ T, err error) error { return err }

func equal[T any](t testing.TB, what string, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{}, netip.AddrPort{})); diff != "" {
		t.Errorf("%s (-want +got):\n%s", what, diff)
	}
}

// wantError checks an error's step, its cause and parts of its text.
func wantError(t testing.TB, err error, op string, cause error, words ...string) {
	t.Helper()
	if failed, ok := errors.AsType[*cm.Error](err); !ok || failed.Op != op || !errors.Is(err, cause) {
		t.Fatalf("got %v; want step %q to fail with %v", err, op, cause)
	}
	if errors.Is(cause, net.ErrClosed) && !errors.Is(err, os.ErrClosed) {
		t.Errorf("%v does not match os.ErrClosed", err)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Errorf("%q does not say %q", err, word)
		}
	}
}

func wantRefusal(t testing.TB, err error, want cm.RejectError) {
	t.Helper()
	got, ok := errors.AsType[*cm.RejectError](err)
	if !ok {
		t.Fatalf("got %v, want a refusal", err)
	}
	equal(t, "the refusal", *got, want)
}

// eventually waits until complain has nothing to say.
func eventually(t testing.TB, complain func() string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute) // The test's own has ended in a cleanup.
	defer cancel()
	for complaint := complain(); complaint != ""; complaint = complain() {
		if ctx.Err() != nil {
			t.Fatal(complaint)
		}
		time.Sleep(2 * time.Millisecond)
	}
}

// start runs call in a goroutine, and returns a function that waits for it.
func start[T any](call func() (T, error)) func() (T, error) {
	result := sync.OnceValues(call)
	running := make(chan struct{})
	go func() {
		defer close(running)
		_, _ = result()
	}()
	return func() (T, error) {
		<-running
		return result()
	}
}

// awaitSleepers waits until n goroutines wait for an event within the named function.
func awaitSleepers(t testing.TB, n int, function string) {
	t.Helper()
	buffer := make([]byte, 1<<20)
	eventually(t, func() string {
		sleepers := 0
		for stack := range strings.SplitSeq(string(buffer[:runtime.Stack(buffer, true)]), "\n\n") {
			if strings.Contains(stack, function) && (strings.Contains(stack, "[IO wait") || strings.Contains(stack, "[select")) {
				sleepers++
			}
		}
		if sleepers < n {
			return fmt.Sprintf("%d goroutines sleep in %s, want %d", sleepers, function, n)
		}
		return ""
	})
}

func run(t testing.TB, command string) {
	t.Helper()
	testenv.Guest(t)
	args := strings.Fields(command)
	if out, err := exec.Command(testenv.Program(t, args[0]), args[1:]...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", command, err, out)
	}
}

// host is the device under test. A simulated one has only a name and an index, and no kernel.
type host struct {
	netlink.Device
	addr   netip.Addr
	kernel *netlink.Conn
}

// setUp skips the test unless the connection manager works here, and fails it if
// it leaves anything behind.
func setUp(t *testing.T) *host {
	t.Helper()
	if rdmatest.Simulated() == nil {
		testenv.Guest(t) // Nothing else may be using the device.
	}
	h := &host{addr: testenv.Addr(t)}
	if rdmatest.Simulated() == nil {
		h.kernel = keep(netlink.Dial())(t)
		h.Device = must(h.kernel.DeviceByName(patient(t), testenv.Device(t)))(t)
	} else {
		dev := must(uverbs.Open(testenv.Device(t)))(t)
		h.Name, h.Index = dev.Name(), dev.Info().Index
		check(t, dev.Close())
	}
	before := h.census(t)
	t.Cleanup(func() {
		if !t.Failed() {
			h.wantCensus(t, before)
		}
	})
	return h
}

// setUpKernel is setUp for a test that asks or alters the kernel, or runs another program.
func setUpKernel(t *testing.T) *host {
	t.Helper()
	testenv.Guest(t)
	return setUp(t)
}

// wildcards returns those of the addresses that reach the device. None reaches a simulated one.
func (h *host) wildcards(addrs ...netip.Addr) []netip.Addr {
	if h.kernel == nil {
		return nil
	}
	return addrs
}

// port describes the device's first port, and leaves the device closed.
func (h *host) port(t testing.TB) uverbs.Port {
	t.Helper()
	dev := must(uverbs.Open(h.Name))(t)
	defer dev.Close()
	return must(dev.Port(1))(t)
}

func (h *host) isRoCE(t testing.TB) bool { return h.port(t).LinkLayer == uverbs.Ethernet }

func (h *host) isIWARP(t testing.TB) bool { return h.port(t).LinkLayer == uverbs.IWARP }

// with skips the test unless the device has features. FeatureConnect stands for InfiniBand's
// handshake, which RoCE has too.
func (h *host) with(t testing.TB, features uverbs.Features) *host {
	t.Helper()
	dev := must(uverbs.Open(h.Name))(t)
	defer dev.Close()
	rdmatest.Needs(t, dev, features)
	return h
}

// carried returns the traffic class that a type of service leads to. InfiniBand's
// subnet administrator decides that, and ours have no policy.
func (h *host) carried(t testing.TB, tos uint8) uint8 {
	if h.isRoCE(t) {
		return tos
	}
	return 0
}

// census is what is held. No verbs object outlives its context.
type census struct{ Descriptors, Goroutines, Contexts, IDs int }

func (h *host) census(t testing.TB) census {
	t.Helper()
	if h.kernel == nil {
		held := rdmatest.Simulated().Census()
		return census{Goroutines: runtime.NumGoroutine(), Contexts: held.Contexts, IDs: held.IDs}
	}
	summary := must(h.kernel.Summary(context.Background(), h.Index))(t)
	return census{len(must(os.ReadDir("/proc/self/fd"))(t)), runtime.NumGoroutine(), summary.Contexts.Value, summary.CMIDs.Value}
}

// objects counts at least the device's PDs, CQs and QPs.
func (h *host) objects(t testing.TB) (n int) {
	t.Helper()
	if h.kernel == nil {
		return rdmatest.Simulated().Census().Objects
	}
	s := must(h.kernel.Summary(t.Context(), h.Index))(t)
	return s.PDs.Value + s.CQs.Value + s.QPs.Value
}

func (h *host) wantCensus(t testing.TB, want census) {
	t.Helper()
	eventually(t, func() string {
		got := h.census(t)
		got.Goroutines = max(got.Goroutines, want.Goroutines) // The last test's may have gone since.
		return cmp.Diff(want, got)
	})
}

func collect[T any](t testing.TB, list iter.Seq2[T, error]) (all []T) {
	t.Helper()
	for item, err := range list {
		check(t, err)
		all = append(all, item)
	}
	return all
}

// awaitRequests waits until the connection manager holds n requests or connections for l.
func (h *host) awaitRequests(t testing.TB, l *cm.Listener, n int) {
	t.Helper()
	eventually(t, func() string {
		if h.kernel == nil {
			return cmp.Diff(n, rdmatest.Simulated().Census().Peers[l.Addr().Port()])
		}
		return cmp.Diff(n, len(slices.DeleteFunc(collect(t, h.kernel.CMIDs(t.Context(), h.Index)), func(id netlink.CMID) bool {
			return id.State != netlink.CMConnect || id.Source.Port() != l.Addr().Port()
		})))
	})
}

// isSoftware reports whether the device is on an interface that does without ARP.
func (h *host) isSoftware() bool { return h.isRxe() || strings.HasPrefix(h.Name, "siw") }

func (h *host) isRxe() bool { return strings.HasPrefix(h.Name, "rxe") }

// netdev names the interface that has the address. Netlink would know only a RoCE port's.
func (h *host) netdev(t testing.TB) string {
	return must(netif.ByIndex(must(netif.Find(h.addr))(t)[0].Interface))(t).Name
}

func at(addr netip.Addr, port uint16) string { return netip.AddrPortFrom(addr, port).String() }

// keep has the test close an object.
func keep[T interface{ Close() error }](object T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		t.Cleanup(func() {
			if err := object.Close(); err != nil && !errors.Is(err, uverbs.ErrInUse) {
				t.Error(err)
			}
		})
		return object
	}
}

func (h *host) listen(t testing.TB, options cm.Options) *cm.Listener {
	t.Helper()
	return keep(cm.Listen(at(h.addr, 0), options))(t)
}

// dial starts to connect.
func dial(ctx context.Context, address string, privateData []byte, options cm.Options) func() (*cm.Conn, error) {
	return start(func() (*cm.Conn, error) { return cm.Dial(ctx, address, privateData, options) })
}

// connect returns the two ends of a new connection to l.
func connect(t testing.TB, l *cm.Listener, address string, options cm.Options) (client, server *cm.Conn) {
	t.Helper()
	ctx, cancel := context.WithCancel(patient(t))
	defer cancel()
	accepted := start(func() (*cm.Conn, error) { return accept(ctx, l) })
	return keep(cm.Dial(ctx, address, nil, options))(t), keep(accepted())(t)
}

func accept(ctx context.Context, l *cm.Listener) (*cm.Conn, error) {
	request, err := l.Next(ctx)
	if err != nil {
		return nil, err
	}
	return request.Accept(ctx, nil)
}

func (h *host) pair(t testing.TB) (client, server *cm.Conn) {
	t.Helper()
	l := h.listen(t, cm.Options{})
	return connect(t, l, l.Addr().String(), cm.Options{})
}

// join completes a connection whose two ends the test has prepared.
func join(t testing.TB, l *cm.Listener, route *cm.Route, prepare func(*cm.Request)) (client, server *cm.Conn) {
	t.Helper()
	ctx := patient(t)
	connected := start(func() (*cm.Conn, error) { return route.Connect(ctx, nil) })
	request := keep(l.Next(ctx))(t)
	prepare(request)
	server = keep(request.Accept(ctx, nil))(t)
	return keep(connected())(t), server
}

// sideOf gives a QP a region.
func sideOf(t testing.TB, qp *uverbs.QP) *rdmatest.Side {
	t.Helper()
	mr := keep(qp.PD().Alloc(256, uverbs.LocalWrite|uverbs.RemoteRead))(t)
	return &rdmatest.Side{PD: qp.PD(), CQ: qp.RecvCQ(), QP: qp, MR: mr}
}

// exchange sends an immediate value each way, or on iWARP nothing. It needs no region, which would keep the device open.
func exchange(t testing.TB, a, b *cm.Conn) {
	t.Helper()
	for _, qps := range [][2]*uverbs.QP{{a.QP(), b.QP()}, {b.QP(), a.QP()}} {
		from, to := qps[0], qps[1]
		must(to.PostRecv(uverbs.RecvWR{}))(t)
		wr := marked(from, uint32(from.Number()))
		must(from.PostSend(wr))(t)
		check(t, rdmatest.Await(t, from.SendCQ(), 1)[0].Err())
		wc := rdmatest.Await(t, to.RecvCQ(), 1)[0]
		check(t, wc.Err())
		equal(t, "the immediate value", wc.Imm, wr.Imm)
	}
}

// marked returns an empty send that has an immediate value, if the device can.
func marked(qp *uverbs.QP, imm uint32) uverbs.SendWR {
	if !qp.PD().Device().Supports(uverbs.FeatureImmediate) {
		return uverbs.SendWR{Op: uverbs.OpSend}
	}
	return uverbs.SendWR{Op: uverbs.OpSendImm, Imm: imm}
}

func awaitEnd(t testing.TB, object interface {
	Done() <-chan struct{}
	Err() error
}) error {
	t.Helper()
	select {
	case <-object.Done():
	case <-patient(t).Done():
		t.Fatal("it has not ended")
	}
	return object.Err()
}

// pattern returns n bytes, none of them zero.
func pattern(n int) []byte { return bytes.Repeat([]byte("abcdefghijklmnopqrstuvw"), n)[:n] }

func padded(data []byte, n int) []byte { return slices.Concat(data, make([]byte, n-len(data))) }
