package ucma

import (
	"errors"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/sys"
)

// uid is every ID's name in its events. Each has a file to itself, so any will
// do but zero, whose events the kernel drops.
const uid = 1

// kernelID is the kernel's [cmid.ID].
type kernelID struct {
	space  cmid.PortSpace
	handle uint32
	thread thread
	// file changes only on the thread.
	file atomic.Pointer[file]
	// turn is held by the one caller that waits for the file.
	turn chan struct{}

	// calls is held for reading by each call, so that the thread outlasts them.
	calls  sync.RWMutex
	closed bool

	// The rest belongs to the thread.
	listening bool
	// left has the files that a listener has moved from. Its unread requests move
	// with it, but their IDs stay behind, and the kernel goes on pointing to them
	// even if their file is closed. So each stays open until they have been read.
	left []*file
	// unread has the events that were read for that reason.
	unread []cmid.Event
}

func newID(space cmid.PortSpace, handle uint32, f *file) *kernelID {
	id := &kernelID{space: space, handle: handle, thread: holdThread(), turn: make(chan struct{}, 1)}
	id.file.Store(f)
	return id
}

// New creates an ID, in the network namespace of the process. The error matches
// [fs.ErrNotExist] if [NodePath] is missing.
func New(space cmid.PortSpace) (id cmid.ID, err error) {
	t := holdThread()
	defer t.letGo()
	c := newCommand(abi.RDMA_USER_CM_CMD_CREATE_ID, abi.Size[abi.RDMAUCMCreateIDResp](), func(response uint64) abi.RDMAUCMCreateID {
		return abi.RDMAUCMCreateID{UID: uid, Response: response, PS: uint16(space)}
	})
	err = t.run(func() error {
		f, err := openFresh(func(f *file) error { return f.write(c) })
		if err == nil {
			id = newID(space, abi.View[abi.RDMAUCMCreateIDResp](c.response).ID, f)
		}
		return err
	})
	return id, err
}

// openFresh opens a file and gives it its first ID. It starts again if the
// process changes its user in between.
func openFresh(fill func(*file) error) (*file, error) {
	for attempt := 1; ; attempt++ {
		f, err := openFile()
		if err != nil {
			return nil, err
		}
		err = fill(f)
		if err == nil {
			return f, nil
		}
		_ = f.Close()
		if !errors.Is(err, syscall.EACCES) || attempt == maxAttempts {
			return nil, err
		}
	}
}

// maxAttempts lets a call outlast Setgroups, Setgid and Setuid in a row.
const maxAttempts = 8

func (id *kernelID) Space() cmid.PortSpace { return id.space }

// run runs a job on the thread, unless the ID is closed.
func (id *kernelID) run(job func() error) error {
	id.calls.RLock()
	defer id.calls.RUnlock()
	if id.closed {
		return net.ErrClosed
	}
	return id.thread.run(job)
}

func (id *kernelID) do(c *command) error {
	if err := sys.Injected("write"); err != nil {
		return err
	}
	return id.run(func() error { return id.write(c) })
}

// doApart runs a command that waits for a peer, and so must not hold up the thread.
// The ID is the caller's alone meanwhile, and moves to and fro if the credentials differ.
func (id *kernelID) doApart(c *command) error {
	if err := sys.Injected("write"); err != nil {
		return err
	}
	id.calls.Lock()
	defer id.calls.Unlock()
	if id.closed {
		return net.ErrClosed
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	// A signal would abandon the TCP connection, and the command cannot be repeated from its port.
	defer sys.HoldSignals()()
	return id.write(c)
}

// write runs on the thread, or apart from it.
func (id *kernelID) write(c *command) error {
	for attempt := 1; ; attempt++ {
		err := id.file.Load().write(c)
		if !errors.Is(err, syscall.EACCES) || attempt == maxAttempts || !id.isStale() {
			return err
		}
		if err := id.move(); err != nil {
			return err
		}
	}
}

// isStale tells a refused file from a refused command, such as a bind to a
// privileged port: the kernel checks the file before it sees that this one is empty.
func (id *kernelID) isStale() bool {
	return errors.Is(id.file.Load().write(&command{message: []byte{0}}), syscall.EACCES)
}

func (id *kernelID) move() error {
	old := id.file.Load()
	fresh, err := openFresh(func(f *file) error { return f.adopt(id.handle, old) })
	if err != nil {
		return err
	}
	id.file.Store(fresh)
	if id.listening {
		id.left = append(id.left, old)
		old.wake()
		return nil
	}
	return old.Close()
}

func (id *kernelID) closeLeft() {
	for _, f := range id.left {
		_ = f.Close()
	}
	id.left = nil
}

func (id *kernelID) Close() error {
	id.calls.Lock()
	defer id.calls.Unlock()
	if id.closed {
		return nil
	}
	id.closed = true
	defer id.thread.letGo()
	return id.thread.run(func() error {
		var err error
		for _, event := range id.unread {
			if request, ok := event.Request.(*kernelID); ok {
				request.thread.letGo()
				err = errors.Join(err, request.release())
			}
		}
		return errors.Join(err, id.release())
	})
}

// release runs on the thread.
func (id *kernelID) release() error {
	defer id.closeLeft()
	f := id.file.Load()
	// If the file is stale, closing it does the same.
	_ = f.destroy(id.handle)
	return f.Close()
}
