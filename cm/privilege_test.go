//go:build linux

package cm_test

import (
	"bytes"
	"errors"
	"flag"
	"os"
	"os/exec"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/rig/testenv"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

var isChild = flag.Bool("child", false, "run as the child process of the same test")

const nobody = 65534

// inChild reports whether this process is one that the test may change for good.
// If not, it runs the test in one.
func inChild(t *testing.T) bool {
	t.Helper()
	testenv.Guest(t)
	if *isChild {
		return true
	}
	child := exec.CommandContext(patient(t), must(os.Executable())(t), "-test.v", "-test.run=^"+t.Name()+"$", "-child")
	if out, err := child.CombinedOutput(); err != nil || !bytes.Contains(out, []byte("--- PASS: "+t.Name()+" ")) {
		t.Fatalf("child: %v\n\t%s", err, bytes.ReplaceAll(out, []byte("\n"), []byte("\n\t")))
	}
	return false
}

// onThreads makes n calls at once, each from a thread with credentials of its own.
func onThreads(n int, call func(i int) error) error {
	errs := make([]error, n)
	var calls sync.WaitGroup
	for i := range n {
		calls.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			errs[i] = call(i)
		})
	}
	calls.Wait()
	return errors.Join(errs...)
}

func TestPrivilegeDrop(t *testing.T) {
	const many = 4
	h, ctx := setUpKernel(t).with(t, uverbs.FeatureUD), patient(t)
	if !inChild(t) {
		return
	}
	l, idle, abandoned := keep(cm.Listen(":471", cm.Options{}))(t), h.listen(t, cm.Options{}), h.listen(t, cm.Options{})
	address := at(h.addr, 471)
	var established [][2]*cm.Conn
	for range many {
		client, server := connect(t, l, address, cm.Options{})
		established = append(established, [2]*cm.Conn{client, server})
	}
	var dials []func() (*cm.Conn, error)
	dialMany := func() {
		for range many {
			dials = append(dials, dial(ctx, address, nil, cm.Options{}))
		}
	}
	dialMany()
	taken, route := must(l.Next(ctx))(t), must(cm.Resolve(ctx, idle.Addr().String(), cm.Options{}))(t)
	refused := dial(ctx, abandoned.Addr().String(), nil, cm.Options{})
	h.awaitRequests(t, l, 2*many)
	h.awaitRequests(t, abandoned, 1)
	sleeping := start(func() (*cm.Conn, error) { return accept(ctx, idle) })
	awaitSleepers(t, 1, "(*Listener).Next")
	sender, member := h.station(t, cm.Options{}), h.station(t, cm.Options{})
	late := keep(cm.ListenUD(at(h.addr, 0), cm.Options{}))(t)
	awaitSleepers(t, 3, "(*UDConn).followID")
	group := must(member.Join(ctx, groupAddr, cm.JoinOptions{}))(t)

	check(t, errors.Join(syscall.Setgroups(nil), syscall.Setgid(nobody), syscall.Setuid(nobody)))

	// These arrive while the listener is still in the file that root opened.
	dialMany()
	h.awaitRequests(t, l, 3*many)
	servers := make([]*cm.Conn, len(dials))
	check(t, onThreads(len(dials), func(i int) (err error) {
		if i == 0 {
			servers[i], err = taken.Accept(ctx, nil)
		} else {
			servers[i], err = accept(ctx, l)
		}
		return err
	}))
	byPeer := map[string]*cm.Conn{}
	for _, server := range servers {
		byPeer[server.RemoteAddr().String()] = keep(server, nil)(t)
	}
	for _, dialled := range dials {
		client := keep(dialled())(t)
		exchange(t, client, byPeer[client.LocalAddr().String()])
	}
	exchange(t, keep(route.Connect(ctx, nil))(t), keep(sleeping())(t))
	check(t, abandoned.Close())
	wantError(t, errorOf(refused()), "connect", syscall.ECONNREFUSED)

	for i, ends := range established {
		exchange(t, ends[0], ends[1])
		must(ends[1-i%2].QP().PostRecv(uverbs.RecvWR{}))(t)
	}
	check(t, onThreads(many, func(i int) error {
		if i < many/2 {
			return established[i][i%2].Close()
		}
		return established[i][i%2].Disconnect(ctx)
	}))
	for i, ends := range established {
		wantFlushed(t, ends[1-i%2])
	}

	sender.say(t, sender.find(t, member), "to one")
	member.hear(t, "to one")
	sender.say(t, must(sender.Join(ctx, groupAddr, cm.JoinOptions{SendOnly: true}))(t).Destination(), "to all")
	member.hear(t, "to all")
	check(t, group.Close())
	// A failure here asks the kernel about the ID, which moves it from under its waiter.
	failNth(1, syscall.ENOBUFS, func() { wantError(t, errorOf(late.Device()), "open device for", syscall.ENOBUFS) })
	sender.find(t, newStation(late, nil)(t))
	wantError(t, errorOf(cm.Listen(":472", cm.Options{})), "bind", syscall.EACCES)
}

// Each change makes every file stale, wherever a call has got to.
func TestCredentialsChangeDuringCalls(t *testing.T) {
	const rounds, many = 3, 3
	h, ctx := setUpKernel(t), patient(t)
	if !inChild(t) {
		return
	}
	options := cm.Options{QP: tiny}
	l := h.listen(t, options)
	for round := range rounds {
		var calls []func() (*cm.Conn, error)
		for range many {
			calls = append(calls, dial(ctx, l.Addr().String(), nil, options))
		}
		h.awaitRequests(t, l, many)
		check(t, syscall.Setgid(round+1))
		// The next change comes as the listener, having moved, takes over one of its requests.
		opens := 0
		restore := sys.InjectFaults(func(call sys.Call) error {
			if opens++; call == "open" && opens == 2+round%many {
				return syscall.Setgid(nobody)
			}
			return nil
		})
		first, err := l.Next(ctx)
		restore()
		check(t, err)
		calls = append(calls, start(func() (*cm.Conn, error) { return first.Accept(ctx, nil) }))
		for range many - 1 {
			calls = append(calls, start(func() (*cm.Conn, error) { return accept(ctx, l) }))
		}
		check(t, errors.Join(syscall.Setgid(0), syscall.Setgroups(nil)))
		var ends []*cm.Conn
		for _, call := range calls {
			ends = append(ends, must(call())(t))
		}
		check(t, onThreads(len(ends), func(i int) error { return ends[i].Close() }))
	}
}
