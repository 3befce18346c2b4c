package simkernel

import (
	"bytes"
	"maps"
	"os"
	"slices"
	"sync"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/sim/connectx/engine"
)

// eventFile is a completion channel, or a node's file of asynchronous events.
type eventFile struct {
	mu      sync.Mutex
	changed sync.Cond
	unread  bytes.Buffer
	// end is what reads return once nothing is unread.
	end    error
	closed bool
}

func newEventFile() *eventFile {
	f := new(eventFile)
	f.changed.L = &f.mu
	return f
}

func (f *eventFile) Read(record []byte) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for f.unread.Len() == 0 {
		if f.end != nil {
			return 0, f.end
		}
		f.changed.Wait()
	}
	return f.unread.Read(record)
}

func (f *eventFile) write(record []byte) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.end == nil {
		f.unread.Write(record)
		f.changed.Signal()
	}
}

func (f *eventFile) finish(end error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.end == nil {
		f.end = end
		f.changed.Broadcast()
	}
}

func (f *eventFile) Close() error {
	f.finish(os.ErrClosed)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closed = true
	f.changed.Broadcast()
	return nil
}

func (f *eventFile) awaitClose() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for !f.closed {
		f.changed.Wait()
	}
}

// kind is a type of object that has events.
type kind uint8

const (
	kindCQ kind = iota
	kindQP
	kindSRQ
)

// source is an object as the engine names it.
type source struct {
	kind   kind
	number uint32
}

// route says where an object's events go, and under which name.
type route struct {
	token          uint64
	async, channel *eventFile
}

// The values of enum ib_event_type, which the UAPI headers lack.
const (
	eventCQError, eventQPFatal, eventRequestError, eventAccessError, eventEstablished = 0, 1, 2, 3, 4
	eventPortActive, eventPortError, eventSRQLimit, eventLastWQE                      = 9, 10, 15, 16
)

var asyncEvents = map[engine.EventType]struct {
	about kind
	code  uint32
}{
	engine.EventCQOverrun:      {kindCQ, eventCQError},
	engine.EventQPFatal:        {kindQP, eventQPFatal},
	engine.EventInvalidRequest: {kindQP, eventRequestError},
	engine.EventAccessError:    {kindQP, eventAccessError},
	engine.EventEstablished:    {kindQP, eventEstablished},
	engine.EventLastWQE:        {kindQP, eventLastWQE},
	engine.EventSRQLimit:       {kindSRQ, eventSRQLimit},
}

// routes takes an adapter's events to their files. It has a lock of its own,
// because the engine's timers raise events too.
type routes struct {
	mu      sync.Mutex
	objects map[source]route
	// listeners has each open node's file of asynchronous events.
	listeners map[*eventFile]struct{}
}

func (r *routes) add(s source, to route) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.objects == nil {
		r.objects = map[source]route{}
	}
	r.objects[s] = to
}

func (r *routes) remove(s source) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.objects, s)
}

func (r *routes) listen(file *eventFile) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.listeners == nil {
		r.listeners = map[*eventFile]struct{}{}
	}
	r.listeners[file] = struct{}{}
}

func (r *routes) ignore(file *eventFile) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.listeners, file)
}

func (r *routes) completed(cq uint32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	to := r.objects[source{kindCQ, cq}]
	to.channel.write(abi.Bytes(&abi.CompEventDesc{CQHandle: to.token}))
}

func (r *routes) raise(e engine.Event) {
	if e.Type == engine.EventCompletion {
		r.completed(e.Object)
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	switch e.Type {
	case engine.EventPortChange:
		record := abi.AsyncEventDesc{Element: uint64(e.Object), EventType: eventPortError}
		if e.Up {
			record.EventType = eventPortActive
		}
		for file := range r.listeners {
			file.write(abi.Bytes(&record))
		}
	case engine.EventDCTDrained:
	default:
		event := asyncEvents[e.Type]
		to := r.objects[source{event.about, e.Object}]
		to.async.write(abi.Bytes(&abi.AsyncEventDesc{Element: to.token, EventType: event.code}))
	}
}

// hangUp tells every node that the device is gone, and waits until each has read
// that. A node that is still being opened needs the fabric's lock to get so far.
func (r *routes) hangUp() {
	r.mu.Lock()
	files := slices.Collect(maps.Keys(r.listeners))
	r.mu.Unlock()
	for _, file := range files {
		file.finish(syscall.EIO)
	}
	for _, file := range files {
		file.awaitClose()
	}
}
