//go:build linux

// Pingpong prints the nanoseconds that some round trips take. It mirrors
// ../testdata/pingpong.c.
//
//	pingpong poll|wait TRIPS
package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	_ "github.com/goverbs/goverbs/provider/rxe"
	"github.com/goverbs/goverbs/uverbs"
)

const size, depth, warmUp = 64, 16, 200

// end is one end of the connection.
type end struct {
	cq             *uverbs.CQ
	qp             *uverbs.QP
	outbox, inbox  uverbs.Slice
	sleeps         bool
	sent, received uint64
	wcs            [2]uverbs.Completion
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func newEnd(sleeps bool) *end {
	dev := must(uverbs.Open(""))
	pd := must(dev.NewPD())
	mr := must(pd.Alloc(2*size, uverbs.LocalWrite))
	e := &end{outbox: mr.Slice(0, size), inbox: mr.Slice(size, 2*size), sleeps: sleeps}
	e.cq = must(dev.NewCQ(uverbs.CQConfig{Depth: 2 * depth}))
	e.qp = must(pd.NewQP(uverbs.QPConfig{SendCQ: e.cq, SendDepth: depth, RecvDepth: depth, SendSGEs: 1, RecvSGEs: 1}))
	for range depth {
		must(e.qp.PostRecv(uverbs.RecvWR{Local: e.inbox}))
	}
	return e
}

// meet connects to the end in another process, and waits until that is ready too.
func (e *end) meet(from io.Reader, to io.Writer) {
	var theirs, ready string
	var peer uverbs.Endpoint
	must(fmt.Fprintf(to, "%s\n", must(must(e.qp.Endpoint()).MarshalText())))
	must(fmt.Fscanln(from, &theirs))
	check(peer.UnmarshalText([]byte(theirs)))
	check(e.qp.Connect(peer))
	must(fmt.Fprintln(to, "ready"))
	must(fmt.Fscanln(from, &ready))
}

func (e *end) send(trip uint64) {
	binary.NativeEndian.PutUint64(e.outbox.Bytes(), trip)
	must(e.qp.PostSend(uverbs.SendWR{Op: uverbs.OpSend, Local: e.outbox}))
}

func (e *end) next() int {
	if e.sleeps {
		return must(e.cq.Wait(context.Background(), e.wcs[:]))
	}
	for {
		if n := must(e.cq.Poll(e.wcs[:])); n > 0 {
			return n
		}
		_, _, _ = syscall.RawSyscall(syscall.SYS_SCHED_YIELD, 0, 0, 0)
	}
}

// await handles completions until there have been so many.
func (e *end) await(sent, received uint64) {
	for e.sent < sent || e.received < received {
		for i := range e.next() {
			wc := &e.wcs[i]
			check(wc.Err())
			if wc.Op == uverbs.OpSend {
				e.sent++
				continue
			}
			e.received++
			if wc.Len != size || binary.NativeEndian.Uint64(e.inbox.Bytes()) != e.received {
				log.Fatalf("message %d is wrong", e.received)
			}
			must(e.qp.PostRecv(uverbs.RecvWR{Local: e.inbox}))
		}
	}
}

func (e *end) answer(trip uint64) {
	e.await(trip-1, trip)
	e.send(trip)
}

// measure drives the server too, unless that is nil.
func measure(client, server *end, trips uint64) {
	var start time.Time
	for trip := uint64(1); trip <= warmUp+trips; trip++ {
		if trip == warmUp+1 {
			start = time.Now()
		}
		client.send(trip)
		if server != nil {
			server.answer(trip)
		}
		client.await(trip, trip)
	}
	fmt.Println(time.Since(start).Nanoseconds())
}

func main() {
	log.SetFlags(0)
	usage := errors.New("usage: pingpong poll|wait TRIPS")
	if len(os.Args) != 3 {
		log.Fatal(usage)
	}
	switch trips := must(strconv.ParseUint(os.Args[2], 10, 32)); os.Args[1] {
	case "poll":
		client, server := newEnd(false), newEnd(false)
		check(client.qp.Connect(must(server.qp.Endpoint())))
		check(server.qp.Connect(must(client.qp.Endpoint())))
		measure(client, server, trips)
	case "wait":
		server := exec.Command(os.Args[0], "serve", os.Args[2])
		server.Stderr = os.Stderr
		from, to := must(server.StdoutPipe()), must(server.StdinPipe())
		check(server.Start())
		client := newEnd(true)
		client.meet(from, to)
		measure(client, nil, trips)
		check(server.Wait())
	case "serve":
		server := newEnd(true)
		server.meet(os.Stdin, os.Stdout)
		for trip := range warmUp + trips {
			server.answer(trip + 1)
		}
		server.await(warmUp+trips, 0)
	default:
		log.Fatal(usage)
	}
}
