// Package uverbs is RDMA verbs in pure Go: devices, protection domains, memory
// regions, completion queues and queue pairs, without cgo or libibverbs.
//
// A device needs a provider, which is imported for its side effect:
//
//	import _ "github.com/goverbs/goverbs/provider/all"
//
// A typical program opens a [Device], registers memory in a [PD], creates a [CQ]
// and a [QP], swaps [Endpoint] and [Remote] with its peer, calls [QP.Connect],
// and then posts requests and collects their completions.
//
// # Concurrency
//
// Everything is safe for concurrent use, unless a CQ and its queues are created
// with SingleOwner. Posting and polling never allocate, and never wait for room
// or for completions. No wait holds an operating system thread.
//
// # Lifetimes
//
// [Device.Close] closes everything made from the device. Other objects may be
// closed in any order, and more than once. Closing one that a request or another
// object still uses returns [ErrInUse], naming the user; the object accepts no
// new work from then on, and is released as soon as its last user lets go.
// An object that is never closed is never released.
package uverbs
