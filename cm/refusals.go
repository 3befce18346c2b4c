package cm

import (
	"context"
	"slices"
	"sync"
	"time"
)

// refusals are the requests that a listener has refused for their MTU. A peer that
// asks again needs no mention; the program gets the others, so that it can say why
// they failed. It is safe for concurrent use.
type refusals struct {
	mu   sync.Mutex
	list []refusal
}

type refusal struct {
	*Request
	due time.Time
}

const (
	// grace is how long a peer has to ask again.
	grace       = 4 * time.Second
	maxRefusals = 64
)

func (r *refusals) add(request *Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.list) < maxRefusals {
		r.list = append(r.list, refusal{request, time.Now().Add(grace)})
	}
}

// forgive forgets the refusal that a new request follows. Both name the same QP.
func (r *refusals) forgive(again *Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.list = slices.DeleteFunc(r.list, func(old refusal) bool {
		return old.asked.QP == again.asked.QP && old.remote.Addr() == again.remote.Addr()
	})
}

// limit returns a context that ends when a refusal is due.
func (r *refusals) limit(ctx context.Context) (context.Context, context.CancelFunc) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.list) == 0 {
		return ctx, func() {}
	}
	// A busy program may not have read the second request yet, so there is always time to.
	return context.WithTimeout(ctx, max(time.Until(r.list[0].due), grace/16))
}

// takeDue returns a request whose peer has not asked again in time, or nil.
func (r *refusals) takeDue() *Request {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.list) == 0 || time.Until(r.list[0].due) > 0 {
		return nil
	}
	due := r.list[0].Request
	r.list = slices.Delete(r.list, 0, 1)
	return due
}
