// Package record describes what a driver asked of the ConnectX model, in a
// form that lets two drivers be compared.
package record

import (
	"fmt"
	"slices"
	"strings"
)

// Kind says where a record came from.
type Kind string

// The kinds of record.
const (
	Command  Kind = "command"  // a firmware command, named as in mlx5_ifc.h
	UMR      Kind = "umr"      // the fields that a UMR work request set in a memory key
	Doorbell Kind = "doorbell" // a send doorbell, plain or BlueFlame
	Arm      Kind = "arm"      // a request for a completion event
	Send     Kind = "send"     // a send WQE, when it is first executed
	Receive  Kind = "receive"  // a receive WQE, when it is consumed
)

// Class says whether a value should be the same in two runs of one scenario.
type Class string

// The classes of value. Only Plain values are comparable between runs.
const (
	Plain   Class = ""
	Address Class = "address" // an address, or something that follows from where memory lies
	Object  Class = "object"  // an object's number or key, or something derived from one
	Unused  Class = "unused"  // bytes that the adapter ignores, and drivers leave stale
)

// Field is one named value.
type Field struct {
	Name  string
	Value uint64
	Class Class `json:",omitempty"`
}

// Range marks bytes of a WQE that are not Plain.
type Range struct {
	Offset, Length int
	Class          Class
}

// Record is one thing that the adapter was asked to do.
type Record struct {
	Kind   Kind
	Name   string  `json:",omitempty"` // the command or the WQE's opcode
	Fields []Field `json:",omitempty"`
	Bytes  []byte  `json:",omitempty"` // the WQE, unwrapped from its ring
	Ranges []Range `json:",omitempty"`
}

// Value returns the named field. Commands leave out fields that are zero, so
// a missing field reads as zero.
func (r Record) Value(name string) uint64 {
	for _, f := range r.Fields {
		if f.Name == name {
			return f.Value
		}
	}
	return 0
}

// Comparable returns a copy of r with only its Plain fields, and with zeros
// for the bytes that are not Plain.
func (r Record) Comparable() Record {
	r.Fields = slices.DeleteFunc(slices.Clone(r.Fields), func(f Field) bool { return f.Class != Plain })
	r.Bytes = slices.Clone(r.Bytes)
	for _, g := range r.Ranges {
		clear(r.Bytes[g.Offset:][:g.Length])
	}
	return r
}

// String renders r on one line.
func (r Record) String() string {
	var b strings.Builder
	b.WriteString(strings.TrimSpace(string(r.Kind) + " " + r.Name))
	for _, f := range r.Fields {
		fmt.Fprintf(&b, " %s=%#x", f.Name, f.Value)
	}
	for segment := range slices.Chunk(r.Bytes, 16) {
		fmt.Fprintf(&b, " %x", segment)
	}
	return b.String()
}
