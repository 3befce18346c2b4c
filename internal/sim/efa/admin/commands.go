package admin

import (
	"encoding/binary"
	"errors"

	"github.com/goverbs/goverbs/internal/sim/efa/engine"
)

// The admin queue: efa_admin_defs.h. The structs named for commands and replies mirror
// efa_admin_cmds_defs.h from after these headers, with the C compiler's padding.
const (
	entrySize      = 64
	replyPhaseByte = 3
)

type commandHeader struct {
	ID            uint16
	Opcode, Flags uint8
}

type replyHeader struct {
	ID       uint16
	Status   uint8
	_        [3]byte
	Consumed uint16
}

var errUnsupported = errors.New("unsupported")

// statusOf returns enum efa_admin_aq_completion_status.
func statusOf(err error) uint8 {
	const success, noResources, unsupported, illegalParameter, busy = 0, 1, 3, 5, 7
	switch {
	case err == nil:
		return success
	case errors.Is(err, engine.ErrLimit):
		return noResources
	case errors.Is(err, errUnsupported):
		return unsupported
	case errors.Is(err, engine.ErrInUse):
		return busy
	}
	return illegalParameter
}

// A handler returns the body of a command's reply, or nil if it has none.
type handler func(a *Adapter, command []byte) (any, error)

// body makes a handler of a method that takes what follows the header.
func body[T any](method func(*Adapter, T) (any, error)) handler {
	return func(a *Adapter, command []byte) (any, error) {
		return method(a, decode[T](command[binary.Size(commandHeader{}):]))
	}
}

// handlers is indexed by enum efa_admin_aq_opcode.
var handlers = map[uint8]handler{
	1:  body((*Adapter).createQP),
	2:  body((*Adapter).modifyQP),
	3:  body((*Adapter).queryQP),
	4:  body((*Adapter).destroyQP),
	5:  body((*Adapter).createAH),
	6:  body((*Adapter).destroyAH),
	7:  (*Adapter).registerMemory,
	8:  body((*Adapter).deregisterMemory),
	9:  body((*Adapter).createCQ),
	10: body((*Adapter).destroyCQ),
	11: body((*Adapter).getFeature),
	12: body((*Adapter).setFeature),
	13: body((*Adapter).getStatistics),
	14: body((*Adapter).allocPD),
	15: body((*Adapter).freePD),
	16: body((*Adapter).allocUAR),
	17: body((*Adapter).freeUAR),
	18: body((*Adapter).createEQ),
	19: body((*Adapter).destroyEQ),
}

// run returns the reply to a command.
func (a *Adapter) run(command []byte) []byte {
	header := decode[commandHeader](command)
	result, err := any(nil), errUnsupported
	if handle := handlers[header.Opcode]; handle != nil {
		result, err = handle(a, command)
	}
	reply := make([]byte, entrySize)
	n := encode(reply, replyHeader{ID: header.ID, Status: statusOf(err), Consumed: a.consumed})
	if err == nil && result != nil {
		encode(reply[n:], result)
	}
	return reply
}

// These fail only for a type that does not fit in an entry, whatever the driver does.

func decode[T any](b []byte) (v T) {
	if _, err := binary.Decode(b, le, &v); err != nil {
		panic(err)
	}
	return v
}

func encode(b []byte, v any) int {
	n, err := binary.Encode(b, le, v)
	if err != nil {
		panic(err)
	}
	return n
}
