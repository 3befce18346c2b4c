package uverbs

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/netif"
)

// A target is an address or a network interface by which Open is to find a device.
type target struct {
	text string
	// gid is the address, or zero.
	gid GID
	// ifi is the interface that was named or has the address. It is zero for an
	// address that is only a GID.
	ifi net.Interface
}

var errUnknownName = errors.New("neither an address nor an interface")

func parseTarget(text string) (target, error) {
	t := target{text: text}
	gid, zone, isAddress := parseGID(text)
	var err error
	switch {
	case !isAddress:
		t.ifi, err = netif.ByName(text)
		if errors.Is(err, netif.ErrNotFound) {
			err = errUnknownName
		}
	case gid.Addr().IsUnspecified():
		err = invalid.Errorf("a wildcard is no device's address; give one, or \"\" for any device")
	case zone != "":
		t.ifi, err = netif.ByZone(zone)
		if errors.Is(err, netif.ErrNotFound) {
			err = fmt.Errorf("%w: the zone names no network interface", ErrNoDevice)
		}
	default:
		t.ifi, err = interfaceWith(gid)
	}
	t.gid = gid
	return t, err
}

// interfaceWith returns an interface that has an address, or zero. One that is
// running comes first, and the loopback interface last.
func interfaceWith(gid GID) (net.Interface, error) {
	interfaces, err := netif.All()
	if err != nil {
		return net.Interface{}, err
	}
	addrs, err := netif.Find(gid.Addr())
	if err != nil {
		return net.Interface{}, err
	}
	holders := slices.DeleteFunc(interfaces, func(ifi net.Interface) bool {
		return !slices.ContainsFunc(addrs, func(a netif.Address) bool { return a.Interface == ifi.Index })
	})
	switch addr := gid.Addr(); {
	case len(holders) == 0:
		return net.Interface{}, nil
	case len(holders) > 1 && addr.Is6() && addr.IsLinkLocalUnicast():
		return net.Interface{}, invalid.Errorf("several interfaces have this address; add a zone, as in %v%%%s or %[1]v%%%[3]s",
			addr, printable(holders[0].Name), printable(holders[1].Name))
	}
	return slices.MaxFunc(holders, func(a, b net.Interface) int { return slices.Compare(holderMerits(a), holderMerits(b)) }), nil
}

func holderMerits(ifi net.Interface) []int {
	return []int{merit(ifi.Flags&net.FlagLoopback == 0), merit(ifi.Flags&net.FlagRunning != 0)}
}

// portGID returns the GID of the port under an IP-over-InfiniBand interface, which
// ends its hardware address (RFC 4391, section 9.1.1).
func (t target) portGID() (gid GID, isIPoIB bool) {
	const addrLength = 20
	if len(t.ifi.HardwareAddr) != addrLength {
		return GID{}, false
	}
	return GID(t.ifi.HardwareAddr[addrLength-len(gid):]), true
}

// homeIn returns the home that the target makes of a port with the given table,
// or zero if the port does not have the target.
func (t target) homeIn(port int, table []GIDEntry, ask judge) (home, error) {
	if gid, isIPoIB := t.portGID(); isIPoIB {
		// The subnet manager may have changed the prefix since.
		if slices.ContainsFunc(table, func(e GIDEntry) bool { return e.Type == GIDTypeIB && e.GID.guid() == gid.guid() }) {
			return home{port: port}, nil
		}
		return home{}, nil
	}
	source := GIDEntry{GID: t.gid, Interface: t.ifi.Index}
	for _, e := range table {
		if !e.matches(source) {
			continue
		}
		s, err := ask(e)
		if err != nil {
			return home{}, err
		}
		if s == foreign {
			continue
		}
		// Only a link-local address is tied to its interface; another may move.
		if !t.gid.IsZero() && !t.gid.Addr().IsLinkLocalUnicast() {
			source.Interface = 0
		}
		return home{port, source}, nil
	}
	return home{}, nil
}

// settle makes the target the device's home, and returns its reach from there. If
// no port has the target, the home stays zero.
func (t target) settle(d *Device) (reach, error) {
	for number := 1; number <= len(d.ports) && d.home.port == 0; number++ {
		table, err := d.queryGIDs(number)
		if err == nil {
			d.home, err = t.homeIn(number, table, d.localGIDs.ask)
		}
		if err != nil {
			return portDown, d.fail("open", err)
		}
	}
	port, err := d.DefaultPort()
	return d.reach(port), err
}

// open goes by the GID tables, which alone know what lies above a port in any
// namespace. Reading one takes an open device.
func (t target) open(devices []found, options OpenOptions) (*Device, error) {
	var (
		best       *Device
		bestReach  reach
		unsearched []error
	)
	// A device that is made on the interface itself comes before one under it, whose
	// table has the same GIDs. Soft-RoCE under it would not even receive.
	var direct, others []found
	for _, f := range devices {
		if t.ifi.Index != 0 && f.portOf(t.ifi) != 0 {
			direct = append(direct, f)
		} else {
			others = append(others, f)
		}
	}
	for _, f := range slices.Concat(direct, others) {
		d, err := open(f, options)
		if err != nil {
			unsearched = append(unsearched, err)
			continue
		}
		r, err := t.settle(d)
		if err != nil {
			unsearched = append(unsearched, err)
		} else if d.home.port != 0 && (best == nil || r > bestReach) {
			best, d, bestReach = d, best, r
		}
		discard(d)
		if bestReach == routable {
			break
		}
	}
	if best != nil {
		return best, nil
	}

	// A port's own interface has no GID if it is a bond's member, if RoCE is off, or on iWARP.
	for _, f := range direct {
		d, err := open(f, options)
		if err != nil {
			return nil, err
		}
		if t.gid.IsZero() || d.caps.IWARP {
			d.home.port = f.portOf(t.ifi)
			return d, nil
		}
		discard(d)
	}
	// As in openBest, a missing node is the last reason to give.
	slices.SortStableFunc(unsearched, func(a, b error) int {
		return merit(errors.Is(a, errNotPassedIn)) - merit(errors.Is(b, errNotPassedIn))
	})
	if len(unsearched) == len(devices) && t.isPlausible() {
		return nil, unsearched[0]
	}
	return nil, &Error{Op: "open", Device: t.text, Err: t.notFound(devices, unsearched)}
}

// isPlausible reports whether some device could have the target. Only InfiniBand
// has GIDs without an interface.
func (t target) isPlausible() bool {
	return t.ifi.Flags&net.FlagLoopback == 0 && (t.ifi.Index != 0 || !t.gid.Addr().Is4())
}

func (t target) notFound(devices []found, unsearched []error) error {
	var why string
	switch {
	case t.ifi.Index == 0:
		why = "has this address, and neither has any interface in this network namespace; give one of this host's own"
	case t.ifi.Flags&net.FlagLoopback != 0:
		why = "serves the loopback interface; give an address of a device's own interface"
	case t.gid.IsZero():
		why = "has a GID on this interface; if it lies above a port's, bring it up and give it an address, " +
			"and otherwise add Soft-RoCE to it with `rdma link add`"
	default:
		why = "has this address as a GID on interface " + printable(t.ifi.Name)
	}
	err := fmt.Errorf("%w %s; there is %s", ErrNoDevice, why, deviceNames(devices))
	if len(unsearched) > 0 {
		err = fmt.Errorf("%w, of which %d could not be searched (%w)", err, len(unsearched), unsearched[0])
	}
	return fmt.Errorf("%w%s", err, exclusiveHint())
}
