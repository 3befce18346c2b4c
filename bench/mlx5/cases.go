//go:build linux && cgo

package main

import "fmt"

// work is what a request does.
type work int

func (w work) String() string {
	return [...]string{
		write: "WRITE", inlineWrite: "inline WRITE", recv: "RECV",
		datagram: "UD SEND", sharedRecv: "SRQ RECV", fetchAdd: "fetch-and-add",
		xrcWrite: "XRC WRITE", dcWrite: "DC WRITE",
	}[w]
}

func (w work) receives() bool { return w == recv || w == sharedRecv }

// style is how Go posts.
type style int

const (
	// reused posts requests that were built before.
	reused style = iota
	// literal assigns a whole literal to each request as it posts.
	literal
	// typed calls the method for that kind of request, such as QP.Write.
	typed
)

type benchCase struct {
	name        string
	singleOwner bool
	batch       int
	work        work
	style       style
	timestamps  bool
	// target is the most that post and poll should cost, as a share of libmlx5's.
	// A case without one is left out of the summary.
	target float64
}

func allCases() (cases []benchCase) {
	common := []work{write, inlineWrite, recv}
	for _, group := range []struct {
		suffix         string
		works          []work
		batch          int
		style          style
		timestamps     bool
		single, locked float64
	}{
		{works: common, batch: 1, style: typed, single: 0.65, locked: 0.8},
		{works: common, batch: 16, single: 0.55, locked: 0.55},
		{suffix: ", literals", works: common, batch: 16, style: literal, single: 0.85, locked: 0.85},
		{works: []work{datagram, sharedRecv, fetchAdd, xrcWrite, dcWrite}, batch: 1, single: 0.85, locked: 0.85},
		{works: []work{xrcWrite, dcWrite}, batch: 16, single: 0.65, locked: 0.65},
		{suffix: ", PostSend", works: []work{write, inlineWrite}, batch: 1},
		{suffix: ", PostRecv", works: []work{recv}, batch: 1},
		{suffix: ", timestamps", works: []work{write}, batch: 1, style: typed, timestamps: true},
		{suffix: ", timestamps", works: []work{write}, batch: 16, timestamps: true},
	} {
		for _, singleOwner := range []bool{true, false} {
			mode, target := "locked", group.locked
			if singleOwner {
				mode, target = "single owner", group.single
			}
			for _, w := range group.works {
				name := fmt.Sprintf("%s, batch %d, %v%s", mode, group.batch, w, group.suffix)
				cases = append(cases, benchCase{name, singleOwner, group.batch, w, group.style, group.timestamps, target})
			}
		}
	}
	return cases
}
