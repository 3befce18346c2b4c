//go:build !(386 || arm || mips || mipsle)

package uverbs

import "sync/atomic"

// atomicPermit holds an object's [permit].
type atomicPermit = atomic.Uint64
