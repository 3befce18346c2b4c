package uverbs

import (
	"fmt"
	"math"

	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/netlink"
)

// QPN is a queue pair's number, of 24 bits.
type QPN = netlink.QPN

// PSN is a packet sequence number, of 24 bits.
type PSN = netlink.PSN

// QKey is the key that a datagram must carry for a UD QP to accept it. Giving a QP
// one with the top bit set may need CAP_NET_RAW.
type QKey uint32

// DCKey is the key that a request must carry for a DC target to accept it.
type DCKey uint64

// SRQN is the number of an SRQ in an XRC domain. It has 24 bits, and is never zero.
type SRQN uint32

func (n SRQN) valid() bool { return n-1 < max24 }

const controlledQKey QKey = 1 << 31

const max24 = 1<<24 - 1

func check24[T QPN | PSN | SRQN](field string, value T) error {
	if value > max24 {
		return invalid.Errorf("%s is %#x, which does not fit 24 bits", field, uint32(value))
	}
	return nil
}

// Endpoint is what a peer needs to reach a QP. It comes from [QP.Endpoint], or can
// be built from the numbers that another protocol carries: QP, PSN, and GID on
// RoCE or LID on InfiniBand. The other fields may be left zero, for unknown.
type Endpoint struct {
	_  struct{}
	QP QPN
	// PSN is the first sequence number that the QP sends.
	PSN PSN
	GID GID
	LID LID

	Type    QPType
	GIDType GIDType
	// GRHRequired says that the port accepts only packets with a global route header.
	GRHRequired bool
	// MTU is the port's, or less if the interface that has the GID carries less. A
	// connection uses the smaller of its two.
	MTU MTU
	// ReadDepth is how many reads and atomics the QP serves at once. Unknown counts as 1.
	ReadDepth int
	QKey      QKey
	// DCKey is a DC target's. SRQ is for the program to set, if it wants to name one with an XRC QP.
	DCKey DCKey
	SRQ   SRQN
}

// Path returns the default way to e.
func (e Endpoint) Path() Path {
	return Path{GID: e.GID, LID: e.LID, Global: e.GRHRequired, Source: GIDEntry{Type: e.GIDType}}
}

func (e Endpoint) String() string {
	return fmt.Sprintf("QP %#x, PSN %#x, GID %v, LID %#x", uint32(e.QP), uint32(e.PSN), e.GID, uint16(e.LID))
}

func (e Endpoint) check() error {
	err := firstError(check24("QP", e.QP), check24("PSN", e.PSN), check24("SRQ", e.SRQ),
		invalid.Range("ReadDepth", e.ReadDepth, math.MaxUint8))
	if e.Type != 0 {
		err = firstError(err, e.Type.check())
	}
	if e.MTU != 0 {
		err = firstError(err, e.MTU.check())
	}
	return firstError(err, invalid.Range("GIDType", int(e.GIDType), int(GIDTypeRoCEv2)))
}

// endpointV1 is version 1 of the encoding.
type endpointV1 struct {
	QP          QPN
	PSN         PSN
	QKey        QKey
	GID         GID
	LID         LID
	MTU         uint16
	Type        QPType
	GIDType     GIDType
	ReadDepth   uint8
	GRHRequired bool
}

// endpointV2 is for those that version 1 cannot hold.
type endpointV2 struct {
	V1    endpointV1
	SRQ   SRQN
	DCKey DCKey
}

func endpointFormat(version byte) format {
	return format{name: "endpoint", kind: 'E', version: version, newest: 2}
}

// MarshalBinary returns bytes that every later version of this package decodes.
// There are 42, or 54 with a DCKey or an SRQ. Every earlier version decodes those of RC, UC and UD.
func (e Endpoint) MarshalBinary() ([]byte, error) {
	v1 := endpointV1{
		QP: e.QP, PSN: e.PSN, QKey: e.QKey, GID: e.GID, LID: e.LID, MTU: uint16(e.MTU),
		Type: e.Type, GIDType: e.GIDType, ReadDepth: uint8(e.ReadDepth), GRHRequired: e.GRHRequired,
	}
	if e.SRQ == 0 && e.DCKey == 0 {
		return encode(endpointFormat(1), v1, e.check())
	}
	return encode(endpointFormat(2), endpointV2{v1, e.SRQ, e.DCKey}, e.check())
}

// AppendBinary appends the result of MarshalBinary to b.
func (e Endpoint) AppendBinary(b []byte) ([]byte, error) {
	data, err := e.MarshalBinary()
	return append(b, data...), err
}

// UnmarshalBinary decodes the result of MarshalBinary, and refuses a damaged one.
// Zeros may follow it, as they do in a connection's private data.
func (e *Endpoint) UnmarshalBinary(data []byte) error {
	if len(data) >= headerLen && data[1] == 2 {
		return decode(endpointFormat(2), data, e, endpointV2.endpoint)
	}
	return decode(endpointFormat(1), data, e, func(v endpointV1) (Endpoint, error) { return endpointV2{V1: v}.endpoint() })
}

func (v2 endpointV2) endpoint() (Endpoint, error) {
	v := v2.V1
	e := Endpoint{
		QP: v.QP, PSN: v.PSN, QKey: v.QKey, GID: v.GID, LID: v.LID, MTU: MTU(v.MTU),
		Type: v.Type, GIDType: v.GIDType, ReadDepth: int(v.ReadDepth), GRHRequired: v.GRHRequired, SRQ: v2.SRQ, DCKey: v2.DCKey,
	}
	return e, e.check()
}

// MarshalText returns the binary form in hexadecimal, which is also e's JSON.
func (e Endpoint) MarshalText() ([]byte, error) { return toHex(e.MarshalBinary()) }

// UnmarshalText decodes the result of MarshalText.
func (e *Endpoint) UnmarshalText(text []byte) error { return fromHex(endpointFormat(1), text, e) }
