package cm_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/goverbs/goverbs/cm"
	"github.com/goverbs/goverbs/internal/sys"
	"github.com/goverbs/goverbs/uverbs"
)

// failNth runs call with the n-th of its calls to the kernel failing, and reports
// whether it made so many.
func failNth(n int, fault error, call func()) (failed bool) {
	var calls atomic.Int32
	defer sys.InjectFaults(func(sys.Call) error {
		if int(calls.Add(1)) == n {
			return fault
		}
		return nil
	})()
	call()
	return int(calls.Load()) >= n
}

// everyFault fails each call of a scenario in turn. A scenario returns what it has
// made, to be closed without faults, and the errors that it has met. Only the steps that
// use verbs can fail on a simulated device.
func everyFault(t *testing.T, useVerbs []string, scenario func(ctx context.Context, h *host) ([]io.Closer, []error)) {
	const fault = syscall.ENOBUFS
	h := setUp(t)
	// This spares each round the opening of the device, whose faults are tested with it.
	must(keep(cm.Resolve(patient(t), at(h.addr, 1), cm.Options{}))(t).NewQP(nil, tiny))(t)
	before, steps := h.census(t), map[string]bool{}
	idle := h.objects(t)
	for n, failed := 1, true; failed; n++ {
		var made []io.Closer
		var errs []error
		failed = failNth(n, fault, func() { made, errs = scenario(patient(t), h) })
		for _, object := range made {
			check(t, object.Close())
		}
		errs = slices.DeleteFunc(errs, func(err error) bool { return err == nil })
		for _, err := range errs {
			named, ok := errors.AsType[*cm.Error](err)
			if !ok || !failed {
				t.Fatalf("fault %d: %v", n, err)
			}
			if errors.Is(err, fault) {
				steps[named.Op] = true
			}
		}
		h.wantCensus(t, before)
		equal(t, fmt.Sprint("the device's objects after fault ", n), h.objects(t), idle)
	}
	if slices.ContainsFunc(useVerbs, func(step string) bool { return !steps[step] }) || h.kernel != nil && len(steps) < 5 {
		t.Errorf("too few steps were made to fail: %v", steps)
	}
}

var tiny = uverbs.QPConfig{SendDepth: 1, RecvDepth: 1}

// both runs two ends at once. When one fails, the other stops waiting for it.
func both(ctx context.Context, a, b func(context.Context) error) []error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	results := make(chan error)
	for _, end := range []func(context.Context) error{a, b} {
		go func() {
			err := end(ctx)
			if err != nil {
				cancel()
			}
			results <- err
		}()
	}
	return []error{<-results, <-results}
}

func TestFaultsWhileConnecting(t *testing.T) {
	everyFault(t, []string{"create QP for", "connect", "accept"}, func(ctx context.Context, h *host) (made []io.Closer, errs []error) {
		options := cm.Options{TOS: new(uint8(8)), QP: tiny}
		l, err := cm.Listen(at(h.addr, 0), options)
		if err != nil {
			return nil, []error{err}
		}
		var ends [2]*cm.Conn
		errs = both(ctx, func(ctx context.Context) (err error) {
			ends[0], err = cm.Dial(ctx, l.Addr().String(), nil, options)
			return err
		}, func(ctx context.Context) (err error) {
			ends[1], err = accept(ctx, l)
			return err
		})
		for _, end := range ends {
			if end != nil {
				made = append(made, end)
			}
		}
		return append(made, l), errs
	})
}

func TestFaultsWithDatagrams(t *testing.T) {
	setUp(t).with(t, uverbs.FeatureUD)
	everyFault(t, []string{"create QP for", "join"}, func(ctx context.Context, h *host) (made []io.Closer, errs []error) {
		c, err := cm.ListenUD(at(h.addr, 0), cm.Options{})
		if err != nil {
			return nil, []error{err}
		}
		if _, err := c.NewQP(nil, tiny); err != nil {
			return []io.Closer{c}, []error{err}
		}
		errs = both(ctx, func(ctx context.Context) error {
			lookup, err := c.Next(ctx)
			if err != nil {
				return err
			}
			return lookup.Accept(nil)
		}, func(ctx context.Context) error {
			to, _, err := c.Lookup(ctx, c.LocalAddr().String(), nil)
			if err != nil {
				return err
			}
			made = append(made, to.AH)
			return errorOf(c.Join(ctx, groupAddr, cm.JoinOptions{}))
		})
		return append(made, c), errs
	})
}

func TestNextWithoutADescriptor(t *testing.T) {
	h, ctx := setUpKernel(t), patient(t)
	l := h.listen(t, cm.Options{})
	dialled := dial(ctx, l.Addr().String(), nil, cm.Options{})
	h.awaitRequests(t, l, 1)
	failNth(1, syscall.EMFILE, func() { wantError(t, errorOf(l.Next(ctx)), "listen", syscall.EMFILE) })
	wantError(t, errorOf(dialled()), "connect", syscall.ECONNREFUSED)
	client, server := connect(t, l, l.Addr().String(), cm.Options{})
	exchange(t, client, server)
}
