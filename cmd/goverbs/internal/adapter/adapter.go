// Package adapter opens the device, port and address that a command's flags ask for.
package adapter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strconv"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/netlink"
	"github.com/goverbs/goverbs/uverbs"
)

// MaxMessage is the longest message that a command accepts, as on ConnectX.
const MaxMessage = 1 << 30

const anyGID = -1

// Options choose an adapter.
type Options struct {
	device         string
	port, gidIndex int
}

// Declare adds the flags. The programs that we imitate name the last differently.
func (o *Options) Declare(flags *cli.Flags, gidNames string) {
	o.gidIndex = anyGID
	flags.String(&o.device, "d,ib-dev", DeviceUsage+" (default: an active one)")
	flags.Int(&o.port, "i,ib-port", 1, math.MaxUint8, "`port` of the device (default: that of -d, or the first active one)")
	flags.Int(&o.gidIndex, gidNames, anyGID, math.MaxUint8, "`index` of the local GID (default: the best for the peer)")
}

// DeclareMTU adds the flag for a path's MTU.
func DeclareMTU(flags *cli.Flags, mtu *uverbs.MTU, byDefault string) {
	flags.Func("m,mtu", "path MTU in `bytes` (default"+byDefault+")", func(text string) error {
		n, _ := strconv.Atoi(text)
		*mtu = uverbs.MTU(n)
		if !slices.Contains([]int{256, 512, 1024, 2048, 4096}, n) {
			return errors.New("want 256, 512, 1024, 2048 or 4096")
		}
		return nil
	})
}

// Adapter is an open device with a protection domain and an active port.
type Adapter struct {
	*uverbs.Device
	PD   *uverbs.PD
	Port uverbs.Port
	// Chosen is the GID that the user asked for, or zero.
	Chosen uverbs.GIDEntry
	gids   []uverbs.GIDEntry
}

// Open opens the adapter. Closing it closes everything made from it.
func (o Options) Open() (*Adapter, error) {
	device, port, err := Split(o.device)
	if err != nil {
		return nil, err
	}
	if port != 0 && o.port != 0 && port != o.port {
		return nil, cli.Usagef("-d names port %d, and -i port %d", port, o.port)
	}
	o.device, o.port = device, cmp.Or(port, o.port)
	dev, err := uverbs.Open(o.device)
	if err != nil {
		return nil, err
	}
	a := &Adapter{Device: dev}
	if err := a.prepare(o); err != nil {
		_ = dev.Close() // The first error says more.
		return nil, err
	}
	return a, nil
}

// OpenRouted opens the port that the connection manager has chosen, unless the user chose another.
func (o Options) OpenRouted(index netlink.DeviceIndex, port int) (*Adapter, error) {
	devices, err := uverbs.Devices()
	if err != nil {
		return nil, err
	}
	// Without netlink the indices are unknown, and cm refuses a wrong device later.
	i := slices.IndexFunc(devices, func(d uverbs.DeviceInfo) bool { return d.Index == index })
	if i < 0 {
		return o.Open()
	}
	name := devices[i].Name
	if o.device == "" {
		o.device, o.port = name, cmp.Or(o.port, port)
	}
	a, err := o.Open()
	if err == nil && (a.Name() != name || a.Port.Number != port) {
		err = fmt.Errorf("the connection goes through %s/%d, not %s/%d: with -R addresses choose the device, so give -d an address and not a name, or dial another", name, port, a.Name(), a.Port.Number)
		return nil, errors.Join(err, a.Close())
	}
	return a, err
}

// ChosenAddr returns the IP address that the user asked for, if any.
func (a *Adapter) ChosenAddr() netip.Addr {
	if a.Chosen.GID.IsZero() || a.Port.LinkLayer != uverbs.Ethernet {
		return netip.Addr{}
	}
	addr := a.Chosen.GID.Addr()
	if addr.Is6() && addr.IsLinkLocalUnicast() {
		return addr.WithZone(strconv.Itoa(a.Chosen.Interface))
	}
	return addr
}

func (a *Adapter) prepare(o Options) (err error) {
	a.Port, err = a.activePort(o.port)
	if err != nil {
		return err
	}
	a.gids, err = a.GIDs(a.Port.Number)
	if err != nil {
		return err
	}
	a.Chosen, err = a.chosenGID(o)
	if err != nil {
		return err
	}
	a.PD, err = a.NewPD()
	return err
}

func (a *Adapter) activePort(wanted int) (port uverbs.Port, err error) {
	if wanted == 0 {
		port, err = a.DefaultPort()
	} else {
		port, err = a.Device.Port(wanted)
	}
	if err == nil && port.State != uverbs.PortActive {
		err = fmt.Errorf("port %d of %s is not active: its state is %v", port.Number, a.Name(), port.State)
	}
	return port, err
}

// chosenGID returns the entry at the index that the user gave, or else that of the
// address in -d, or else zero.
func (a *Adapter) chosenGID(o Options) (uverbs.GIDEntry, error) {
	if o.gidIndex != anyGID {
		i := slices.IndexFunc(a.gids, func(e uverbs.GIDEntry) bool { return e.Index == o.gidIndex })
		if i < 0 {
			return uverbs.GIDEntry{}, fmt.Errorf("port %d of %s has no GID at index %d; it has %v", a.Port.Number, a.Name(), o.gidIndex, a.gids)
		}
		return a.gids[i], nil
	}
	_, notAddress := uverbs.ParseGID(o.device)
	if notAddress == nil && a.Port.LinkLayer == uverbs.Ethernet {
		return a.SourceGID(a.Port.Number, uverbs.GID{})
	}
	return uverbs.GIDEntry{}, nil
}

// Source returns the GID to use: the user's choice, or else local, our end of the
// TCP connection, if the port has that address, or else the best for the peer's
// GID, which is zero while unknown.
func (a *Adapter) Source(local netip.Addr, peer uverbs.GID) (uverbs.GIDEntry, error) {
	if !a.Chosen.GID.IsZero() {
		return a.Chosen, nil
	}
	ours := uverbs.GIDFromAddr(local)
	if peer.IsZero() && slices.ContainsFunc(a.gids, func(e uverbs.GIDEntry) bool { return e.GID == ours }) {
		// No entry is closer to an address than its own. The interface in -d may lack its family.
		entry, err := a.SourceGID(a.Port.Number, ours)
		if !errors.Is(err, uverbs.ErrNoGID) {
			return entry, err
		}
	}
	return a.SourceGID(a.Port.Number, peer)
}

// Await returns at least one completion, all of them successes. It sleeps if
// events is set, and otherwise spins.
func Await(ctx context.Context, cq *uverbs.CQ, wcs []uverbs.Completion, events bool) ([]uverbs.Completion, error) {
	var n int
	for n == 0 {
		// Looking only before a poll loses no completion.
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		var err error
		if events {
			n, err = cq.Wait(ctx, wcs)
		} else {
			n, err = cq.Poll(wcs)
		}
		if err != nil {
			return nil, cmp.Or(context.Cause(ctx), err)
		}
	}
	for i := range wcs[:n] {
		if wcs[i].Status != uverbs.StatusSuccess {
			return nil, wcs[i].Err()
		}
	}
	return wcs[:n], nil
}
