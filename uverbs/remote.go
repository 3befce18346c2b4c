package uverbs

import (
	"fmt"
	"math"

	"github.com/goverbs/goverbs/internal/invalid"
)

// Remote is a range of a peer's memory. It comes from the peer's [MR.Remote], or
// can be built from the numbers that another protocol carries.
//
// What it says is checked before a request is posted. A zero Len or Access means
// unknown, and leaves that check to the peer's adapter. An empty range has
// [NoAccess]. The zero Remote serves only a request of no bytes.
type Remote struct {
	_         struct{}
	Addr, Len uint64
	Key       RKey
	Access    Access
}

// Slice returns bytes lo to hi of r. Since r comes from a peer, a range outside
// it is an error, [ErrOutOfRange], not a panic.
func (r Remote) Slice(lo, hi uint64) (Remote, error) {
	limit := math.MaxUint64 - r.Addr
	if r.Len != 0 || r.Access == NoAccess {
		limit = min(limit, r.Len)
	}
	if lo > hi || hi > limit {
		return Remote{}, &Error{Op: "slice remote range", Err: fmt.Errorf("[%d:%d] of %d bytes: %w", lo, hi, limit, ErrOutOfRange)}
	}
	r.Addr, r.Len = r.Addr+lo, hi-lo
	if lo == hi {
		r.Access = NoAccess
	}
	return r, nil
}

func (r Remote) String() string {
	return fmt.Sprintf("%d bytes at %#x, key %#x, %v", r.Len, r.Addr, uint32(r.Key), r.Access)
}

func (r Remote) check() error {
	if r.Addr+r.Len < r.Addr {
		return invalid.Errorf("%d bytes from address %#x pass the end of the address space", r.Len, r.Addr)
	}
	return nil
}

// remoteV1 is version 1 of the encoding.
type remoteV1 struct {
	Addr, Len uint64
	Key       RKey
	Access    Access
}

var remoteFormat = format{name: "remote range", kind: 'R', version: 1, newest: 1}

// MarshalBinary returns bytes that every later version of this package decodes.
// In this version there are 30.
func (r Remote) MarshalBinary() ([]byte, error) {
	return encode(remoteFormat, remoteV1{r.Addr, r.Len, r.Key, r.Access}, r.check())
}

// AppendBinary appends the result of MarshalBinary to b.
func (r Remote) AppendBinary(b []byte) ([]byte, error) {
	data, err := r.MarshalBinary()
	return append(b, data...), err
}

// UnmarshalBinary decodes the result of MarshalBinary, and refuses a damaged one.
// Zeros may follow it, as they do in a connection's private data.
func (r *Remote) UnmarshalBinary(data []byte) error {
	return decode(remoteFormat, data, r, func(v remoteV1) (Remote, error) {
		decoded := Remote{Addr: v.Addr, Len: v.Len, Key: v.Key, Access: v.Access}
		return decoded, decoded.check()
	})
}

// MarshalText returns the binary form in hexadecimal, which is also r's JSON.
func (r Remote) MarshalText() ([]byte, error) { return toHex(r.MarshalBinary()) }

// UnmarshalText decodes the result of MarshalText.
func (r *Remote) UnmarshalText(text []byte) error { return fromHex(remoteFormat, text, r) }
