package addresses

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"syscall"
	"time"
)

// headStart is how long an attempt runs alone. It is far above package net's, because
// here the server's program takes part in the handshake, and sees each attempt.
const headStart = 2 * time.Second

// Try calls attempt for each of address's addresses until one succeeds. The next
// starts when one fails, or has had its head start or its share of ctx's deadline.
// Attempts overlap, so a slow peer still has the whole deadline. When Try returns,
// the other attempts have ended, and what they made is closed.
//
// The error matches that of the attempt which got furthest, and quotes the others.
func Try[T io.Closer](ctx context.Context, address string, attempt func(context.Context, netip.AddrPort) (T, error)) (T, error) {
	addrs, err := Lookup(ctx, address)
	if err != nil {
		var none T
		return none, err
	}
	return tryAll(ctx, addrs, attempt)
}

// Final marks an attempt's error as the peer's own answer. Try returns it as it is,
// and asks at no other address.
func Final(err error) error { return final{err} }

type final struct{ error }

func tryAll[T io.Closer](ctx context.Context, addrs []netip.AddrPort, attempt func(context.Context, netip.AddrPort) (T, error)) (none T, _ error) {
	type result struct {
		index int
		made  T
		err   error
	}
	results, running := make(chan result), 0
	attempts, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		for range running {
			if late := <-results; late.err == nil {
				_ = late.made.Close()
			}
		}
	}()

	failures := make([]error, len(addrs))
	for next := 0; next == 0 || running > 0 || next < len(addrs) && ctx.Err() == nil; {
		var impatience <-chan time.Time
		if index := next; index < len(addrs) {
			go func() {
				made, err := attempt(attempts, addrs[index])
				results <- result{index, made, err}
			}()
			next, running = next+1, running+1
			impatience = time.After(share(ctx, len(addrs)-index))
		}
		select {
		case <-impatience:
		case r := <-results:
			running--
			if answer, ok := errors.AsType[final](r.err); ok {
				return none, answer.error
			}
			if r.err == nil {
				return r.made, nil
			}
			failures[r.index] = r.err
		}
	}
	return none, Blame(failures)
}

// share returns the head start of the first of n attempts.
func share(ctx context.Context, n int) time.Duration {
	if deadline, ok := ctx.Deadline(); ok {
		return min(headStart, time.Until(deadline)/time.Duration(n))
	}
	return headStart
}

// Blame makes one error of the failures at a name's addresses. Nil ones are left out.
func Blame(failures []error) error {
	failures = slices.DeleteFunc(slices.Clone(failures), func(err error) bool { return err == nil })
	slices.SortStableFunc(failures, func(a, b error) int { return progress(b) - progress(a) })
	var blamed error
	for _, err := range failures {
		if blamed == nil {
			blamed = err
		} else {
			blamed = fmt.Errorf("%w; also %s", blamed, err.Error())
		}
	}
	return blamed
}

// progress ranks a failure by how far its attempt got.
func progress(err error) int {
	is := func(cause error) bool { return errors.Is(err, cause) }
	switch {
	case is(context.Canceled), is(context.DeadlineExceeded):
		return 2
	case IsUnusable(err):
		return 0
	}
	return 1
}

// IsUnusable reports whether err says that this machine cannot use an address at all.
func IsUnusable(err error) bool {
	return slices.ContainsFunc([]error{syscall.ENODEV, syscall.ENETUNREACH, syscall.EADDRNOTAVAIL, syscall.EAFNOSUPPORT},
		func(cause error) bool { return errors.Is(err, cause) })
}
