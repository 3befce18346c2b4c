// Package ucma speaks to the kernel's connection manager, through
// /dev/infiniband/rdma_cm. The authority is Linux's core/ucma.c.
//
// Its commands are write() calls, which the kernel takes only from a thread with
// the very credentials that opened the file. After a change of user, no two of
// Go's threads share theirs. So one thread opens every file and makes every call,
// and an ID whose file has gone stale moves to a new one.
package ucma

import (
	"runtime"
	"sync"
)

// thread runs jobs one at a time, for as long as anything holds it.
type thread struct{ jobs chan func() }

var shared struct {
	sync.Mutex
	thread  thread
	holders int
}

func holdThread() thread {
	shared.Lock()
	defer shared.Unlock()
	shared.holders++
	if shared.holders == 1 {
		shared.thread = thread{make(chan func())}
		go shared.thread.serve()
	}
	return shared.thread
}

func (t thread) letGo() {
	shared.Lock()
	defer shared.Unlock()
	shared.holders--
	if shared.holders == 0 {
		close(t.jobs)
	}
}

func (t thread) serve() {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	for job := range t.jobs {
		job()
	}
}

func (t thread) run(job func() error) error {
	result := make(chan error, 1)
	t.jobs <- func() { result <- job() }
	return <-result
}
