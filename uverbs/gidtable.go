package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math/bits"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/abi"
	"github.com/goverbs/goverbs/internal/invalid"
	"github.com/goverbs/goverbs/internal/kernel"
)

// GIDEntry is an entry of a port's GID table.
//
// Where one selects a source address, its zero fields match anything and Index
// alone is refused: addresses move between indexes, so each use looks the entry up anew.
// Unless it gives a GID, it selects only among this network namespace's addresses.
type GIDEntry struct {
	_    struct{}
	GID  GID
	Type GIDType
	// Interface is the index of the RoCE address's network interface, in the
	// namespace that the interface is in.
	Interface int
	Index     int
}

func (e GIDEntry) String() string { return fmt.Sprintf("%d: %v (%v)", e.Index, e.GID, e.Type) }

func (e GIDEntry) selectsAny() bool {
	return e.GID.IsZero() && e.Type == 0 && e.Interface == 0 && e.Index == 0
}

// GIDs returns the occupied entries of a port's GID table. The table may have
// holes, so an entry's position in the result is not its Index. On RoCE it has the
// addresses of every network namespace.
func (d *Device) GIDs(port int) (table []GIDEntry, err error) {
	err = d.control("query GIDs", func() (err error) {
		table, err = d.queryGIDs(port)
		return err
	})
	return table, err
}

// SourceGID returns the entry that a port would use to reach peer, or to present
// to peers if that is zero. It prefers an address of a running interface, then RoCE
// v2, then an address of the peer's scope or a routable one, then one that is not
// deprecated, then the one closest to the peer's, then IPv4. On RoCE it considers
// only addresses in the calling thread's network namespace, and keeps to the
// address or interface given to [Open].
func (d *Device) SourceGID(port int, peer GID) (entry GIDEntry, err error) {
	err = d.control("choose GID", func() (err error) {
		entry, err = d.findGID(port, GIDEntry{}, peer)
		return err
	})
	return entry, err
}

func (d *Device) queryGIDs(port int) ([]GIDEntry, error) {
	err := d.checkPort(port)
	if err != nil || d.ports[port-1].roceOff() {
		return nil, err
	}
	capacity := 0
	for _, p := range d.ports {
		capacity += p.GIDTableLen
	}
	reported, err := d.kernel.QueryGIDs(min(capacity, kernel.MaxGIDs))
	if err != nil {
		return nil, err
	}
	var table []GIDEntry
	for _, r := range reported {
		entry := GIDEntry{GID: GID(abi.Bytes(&r.GID)), Type: GIDType(r.GIDType) + GIDTypeIB, Interface: count(r.NetdevIfindex), Index: count(r.GIDIndex)}
		// InfiniBand fills unused entries with the subnet prefix.
		if int(r.PortNum) == port && (entry.Type != GIDTypeIB || entry.GID.guid() != GUID{}) {
			table = append(table, entry)
		}
	}
	return table, nil
}

// findGID chooses a source address.
func (d *Device) findGID(port int, want GIDEntry, peer GID) (GIDEntry, error) {
	return d.locateGID(port, want, peer, d.localGIDs.ask)
}

// findGIDCheaply is findGID for paths, which a datagram service makes by the
// thousand. It trusts the standings that earlier calls found, but asks again
// before it refuses.
func (d *Device) findGIDCheaply(port int, want GIDEntry, peer GID) (GIDEntry, error) {
	entry, err := d.locateGID(port, want, peer, d.localGIDs.recall)
	if errors.Is(err, ErrNoGID) {
		return d.findGID(port, want, peer)
	}
	return entry, err
}

func (d *Device) locateGID(port int, want GIDEntry, peer GID, judge judge) (GIDEntry, error) {
	if want.Index != 0 && want.GID.IsZero() {
		return GIDEntry{}, invalid.Errorf("Source has only an Index, which selects nothing; give it that entry of Device.GIDs")
	}
	table, err := d.queryGIDs(port)
	if err != nil {
		return GIDEntry{}, err
	}
	entry, err := chooseGID(table, d.home.narrow(want, port, table), peer, judge)
	if len(table) == 0 {
		err = fmt.Errorf("%w: %w", err, d.ports[port-1].noSourceCause())
	}
	if err != nil {
		return GIDEntry{}, fmt.Errorf("port %d: %w", port, err)
	}
	return entry, nil
}

// maxGIDIndex is the last entry that a path can name, though tables may be longer.
const maxGIDIndex = 255

// chooseGID returns the best entry of the highest standing. An address that the
// caller names may be another namespace's, since the kernel allows that.
func chooseGID(table []GIDEntry, want GIDEntry, peer GID, judge judge) (GIDEntry, error) {
	candidates := slices.DeleteFunc(slices.Clone(table), func(e GIDEntry) bool {
		return !e.matches(want) || !e.reaches(peer) || e.Index > maxGIDIndex
	})
	if len(candidates) == 0 {
		return GIDEntry{}, noGID(table, want, peer)
	}
	slices.SortStableFunc(candidates, func(a, b GIDEntry) int { return slices.Compare(b.merits(peer), a.merits(peer)) })
	best, named := candidates[0], !want.GID.IsZero()
	if named && !slices.ContainsFunc(candidates, func(e GIDEntry) bool { return e.Interface != best.Interface }) {
		return best, nil
	}
	highest := foreign
	for _, e := range candidates {
		// The right scope counts for more than deprecation (RFC 6724, section 5).
		if highest == deprecated && (e.Type != best.Type || e.hasScopeOf(peer) != best.hasScopeOf(peer)) {
			break
		}
		s, err := judge(e)
		if err != nil || s == live {
			return e, err
		}
		if s > highest {
			best, highest = e, s
		}
	}
	if named || highest != foreign {
		return best, nil
	}
	return GIDEntry{}, fmt.Errorf("%w%s: this network namespace lacks the interface that has %v; "+
		"run in the interface's namespace, or give this one an address on the port", ErrNoGID, sought(want, peer), best.GID)
}

func (e GIDEntry) matches(want GIDEntry) bool {
	return cmp.Or(want.GID, e.GID) == e.GID && cmp.Or(want.Type, e.Type) == e.Type &&
		cmp.Or(want.Interface, e.Interface) == e.Interface
}

// reaches reports whether a packet can go from e to peer: IP families do not mix.
func (e GIDEntry) reaches(peer GID) bool {
	return peer.IsZero() || e.Type == GIDTypeIB || e.GID.Addr().Is4() == peer.Addr().Is4()
}

// merits ranks e as a source address for peer, the weightiest criterion first.
func (e GIDEntry) merits(peer GID) []int {
	if e.Type == GIDTypeIB {
		return nil // The first entry is the port's own GUID.
	}
	shared := 0
	for i := 0; !peer.IsZero() && i < len(peer) && shared == 8*i; i++ {
		shared += bits.LeadingZeros8(e.GID[i] ^ peer[i])
	}
	return []int{merit(e.Type == GIDTypeRoCEv2), merit(e.hasScopeOf(peer)), shared, merit(e.GID.Addr().Is4())}
}

func (e GIDEntry) hasScopeOf(peer GID) bool {
	return e.GID.Addr().IsLinkLocalUnicast() == peer.Addr().IsLinkLocalUnicast()
}

func merit(has bool) int {
	if has {
		return 1
	}
	return 0
}

// sought puts a selection into words.
func sought(want GIDEntry, peer GID) string {
	var text strings.Builder
	if !want.GID.IsZero() {
		fmt.Fprintf(&text, " equal to %v", want.GID)
	}
	if want.Type != 0 {
		fmt.Fprintf(&text, " of type %v", want.Type)
	}
	if want.Interface != 0 {
		fmt.Fprintf(&text, " on interface %d", want.Interface)
	}
	if !peer.IsZero() {
		fmt.Fprintf(&text, " to reach %v", peer)
	}
	return text.String()
}

func noGID(table []GIDEntry, want GIDEntry, peer GID) error {
	text := sought(want, peer)
	if len(table) == 0 {
		return fmt.Errorf("%w%s; the table is empty", ErrNoGID, text)
	}
	if table[len(table)-1].Index > maxGIDIndex {
		text += fmt.Sprintf(" with an index up to %d", maxGIDIndex)
	}
	return fmt.Errorf("%w%s; the table has %v", ErrNoGID, text, table)
}
