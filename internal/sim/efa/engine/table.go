package engine

import "fmt"

// table numbers objects from zero. A number's low bits are its slot, and the rest
// vary, as efa_admin_create_qp_resp allows: a driver that indexes by the whole
// number, or takes zero for none, goes wrong at once.
type table[T any] struct {
	slots             map[uint32]numbered[T]
	size, limit, next uint32
}

type numbered[T any] struct {
	number uint32
	object *T
}

// newTable holds size objects, with numbers below limit. Both are powers of two.
func newTable[T any](size, limit uint32) table[T] {
	return table[T]{slots: make(map[uint32]numbered[T]), size: size, limit: limit}
}

func (t *table[T]) add(object *T) (uint32, error) {
	if len(t.slots) == int(t.size) {
		return 0, ErrLimit
	}
	for {
		number := t.next
		t.next = (t.next + t.size + 1) % t.limit
		if _, used := t.slots[number%t.size]; !used {
			t.slots[number%t.size] = numbered[T]{number, object}
			return number, nil
		}
	}
}

// find returns nil if there is no such object.
func (t *table[T]) find(number uint32) *T {
	if slot := t.slots[number%t.size]; slot.number == number {
		return slot.object
	}
	return nil
}

func (t *table[T]) get(number uint32) (*T, error) {
	if object := t.find(number); object != nil {
		return object, nil
	}
	return nil, fmt.Errorf("%w: %#x", ErrNoObject, number)
}

func (t *table[T]) remove(number uint32) { delete(t.slots, number%t.size) }
