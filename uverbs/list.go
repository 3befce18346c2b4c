package uverbs

import "iter"

// list is a doubly linked list whose members bring their own links. So joining it
// does not allocate, and leaving it takes no search. The zero list is empty.
type list[T any] struct{ first, last *link[T] }

// link is a place in at most one list.
type link[T any] struct {
	value      T
	in         *list[T]
	prev, next *link[T]
}

// push appends value by way of k, unless k is in a list already.
func (l *list[T]) push(k *link[T], value T) {
	if k.in != nil {
		return
	}
	*k = link[T]{value: value, in: l, prev: l.last}
	if l.last == nil {
		l.first = k
	} else {
		l.last.next = k
	}
	l.last = k
}

// leave takes k out of its list, if it is in one.
func (k *link[T]) leave() {
	l := k.in
	if l == nil {
		return
	}
	if k.prev == nil {
		l.first = k.next
	} else {
		k.prev.next = k.next
	}
	if k.next == nil {
		l.last = k.prev
	} else {
		k.next.prev = k.prev
	}
	*k = link[T]{}
}

// front returns the oldest value, or zero.
func (l *list[T]) front() (value T) {
	if l.first != nil {
		value = l.first.value
	}
	return value
}

// all yields the values, oldest first. The one yielded may leave.
func (l *list[T]) all() iter.Seq[T] {
	return func(yield func(T) bool) {
		for k := l.first; k != nil; {
			value := k.value
			k = k.next
			if !yield(value) {
				return
			}
		}
	}
}
