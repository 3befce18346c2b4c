package netlink

import (
	"encoding/binary"
	"fmt"
)

// ResourceID tells a resource from the others of its kind on a device.
type ResourceID uint32

// CounterSetID names a [CounterSet] on a device.
type CounterSetID uint32

// QPN is a queue pair's number. Package uverbs uses the same type, and so it does
// for [PSN], [LKey], [RKey] and [GUID].
type QPN uint32

// PSN is a packet sequence number.
type PSN uint32

// LKey is the key by which local requests name a region.
type LKey uint32

// RKey is the key by which a peer's requests name a region.
type RKey uint32

// LID is a port's address within its subnet. Only Omni-Path uses more than 16 bits.
type LID uint32

// GUID is a 64-bit identifier of a node, a system or a subnet, in the order of the wire.
type GUID [8]byte

// String returns four groups of hexadecimal digits, such as 0002:c903:0001:e0f0.
func (g GUID) String() string { return fmt.Sprintf("%x:%x:%x:%x", g[:2], g[2:4], g[4:6], g[6:]) }

func decodeGUID(r record, attr uint16) Optional[GUID] {
	number := u64[uint64](r, attr)
	return Optional[GUID]{GUID(binary.BigEndian.AppendUint64(nil, number.Value)), number.Valid}
}
