package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"syscall"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/invalid"
)

// Path is the way to a port: libibverbs' address handle attributes.
type Path struct {
	_ struct{}
	// GID is the destination. InfiniBand needs it only for a global path.
	GID GID
	// LID is the destination on InfiniBand, or the router towards it.
	LID LID
	// Port is the local port. Zero means a QP's own, or [Device.DefaultPort].
	Port int
	// Source selects the local address. Zero lets the library choose.
	Source GIDEntry
	// Global asks for a global route header on InfiniBand. RoCE always has one,
	// and so does a path that needs it: for multicast, another subnet, a port
	// that requires it, or a TrafficClass, FlowLabel or HopLimit.
	Global bool

	// TrafficClass is the IP type of service on RoCE v2: DSCP times four, plus ECN.
	TrafficClass uint8
	// FlowLabel has 20 bits. RoCE v2 derives the UDP source port from it.
	FlowLabel uint32
	// HopLimit is 64 if left zero.
	HopLimit uint8
	// ServiceLevel is from 0 to 15; on RoCE it is the priority, from 0 to 7.
	ServiceLevel uint8
	// PathBits are the low bits of the source LID, on a port that has several.
	PathBits uint8
	// StaticRate limits the rate. Zero is the port's.
	StaticRate Rate
}

// Rate is an InfiniBand rate code, numbered as libibverbs' enum ibv_rate.
type Rate uint8

const (
	defaultHopLimit = 64
	maxFlowLabel    = 1<<20 - 1
)

// route is a Path resolved against a port's present GID table.
type route struct {
	attr     abi.AHAttr
	source   GIDEntry
	ethernet bool
}

func (d *Device) resolve(p Path, number int) (route, error) {
	port := d.ports[number-1]
	r := route{ethernet: port.LinkLayer == Ethernet, attr: abi.AHAttr{
		DLID: uint16(p.LID), SL: p.ServiceLevel, SrcPathBits: p.PathBits, StaticRate: uint8(p.StaticRate), PortNum: uint8(number),
	}}
	if err := p.check(port.LinkLayer); err != nil {
		return route{}, err
	}
	global := port.LinkLayer != InfiniBand || port.GRHRequired || p.Global || p.GID.Addr().IsMulticast() ||
		p.TrafficClass != 0 || p.FlowLabel != 0 || p.HopLimit != 0
	if p.GID.IsZero() {
		if global {
			return route{}, invalid.Errorf("the destination has no GID, which a global path needs; on RoCE, every path is global")
		}
		return r, nil
	}
	var err error
	if r.source, err = d.findGIDCheaply(number, p.Source, p.GID); err != nil {
		return route{}, err
	}
	if global || p.GID.subnet() != r.source.GID.subnet() {
		r.attr.IsGlobal = 1
		r.attr.GRH = abi.GlobalRoute{
			DGID: p.GID, SGIDIndex: uint8(r.source.Index),
			FlowLabel: p.FlowLabel, TrafficClass: p.TrafficClass, HopLimit: cmp.Or(p.HopLimit, defaultHopLimit),
		}
	}
	return r, nil
}

func (p Path) check(layer LinkLayer) error {
	const maxServiceLevel, maxPriority, maxPathBits = 15, 7, 127
	levels := maxServiceLevel
	if layer == Ethernet {
		levels = maxPriority
	}
	if layer == IWARP {
		return errOnlyCM
	}
	if layer == InfiniBand && (p.LID == 0 || p.LID == unassignedLID) {
		return invalid.Errorf("the destination has no LID, which InfiniBand needs; is a subnet manager running?")
	}
	if p.FlowLabel > maxFlowLabel {
		return invalid.Errorf("FlowLabel is %#x, which does not fit 20 bits", p.FlowLabel)
	}
	return firstError(invalid.Range("ServiceLevel", int(p.ServiceLevel), levels), invalid.Range("PathBits", int(p.PathBits), maxPathBits))
}

// explain adds to the kernel's failure to find the destination's MAC address.
func (r route) explain(err error) error {
	var hint string
	switch {
	case !r.ethernet:
		return err
	case errors.Is(err, syscall.ENODEV):
		hint = "the source address's interface is not in this network namespace"
	case errors.Is(err, syscall.ETIMEDOUT), errors.Is(err, syscall.ENETUNREACH), errors.Is(err, syscall.EHOSTUNREACH):
		hint = "the destination must answer a ping from the source address"
	default:
		return err
	}
	return fmt.Errorf("from %v to %v: %w; %s", r.source.GID, GID(r.attr.GRH.DGID), err, hint)
}

// dest returns the route in the form that modifying a QP takes.
func (r route) dest() abi.QPDest {
	a := r.attr
	return abi.QPDest{
		DGID: a.GRH.DGID, FlowLabel: a.GRH.FlowLabel, SGIDIndex: a.GRH.SGIDIndex,
		HopLimit: a.GRH.HopLimit, TrafficClass: a.GRH.TrafficClass,
		DLID: a.DLID, SL: a.SL, SrcPathBits: a.SrcPathBits, StaticRate: a.StaticRate, IsGlobal: a.IsGlobal, PortNum: a.PortNum,
	}
}
