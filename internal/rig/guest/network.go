//go:build linux

package guest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// A Network joins an rxe device in each of two guests. The zero value is a cable
// with IPv4 addresses and an MTU of 1500.
type Network struct {
	Name   string
	Family Family
	// MTU is that of each guest's port, the interface under its device.
	MTU [2]int
	// VLAN, if set, puts the addresses on this VLAN of the port, with VLANMTU or
	// else the port's.
	VLAN, VLANMTU int
	// Bond, if set, makes each port a bond of two links.
	Bond BondMode
	// Router puts the guests in different subnets, with a router between.
	Router bool
}

// A BondMode is a mode of Linux's bonding driver.
type BondMode string

// An active-backup bond's links go to one switch, so that each guest can fail over
// by itself. A balanced one's go straight to the other guest's.
const (
	ActiveBackup BondMode = "active-backup"
	Balanced     BondMode = "balance-xor"
)

// A Family is a kind of address.
type Family int

// A network has addresses of one family, beside the link-local ones of every interface.
const (
	IPv4 Family = iota
	IPv6
	LinkLocal
)

// Networks are those that the guest command knows by name, and that test/network covers.
var Networks = []Network{
	{Name: "cable"},
	{Name: "jumbo", MTU: [2]int{9000, 9000}},
	{Name: "mixed-mtu", MTU: [2]int{1500, 9000}},
	{Name: "vlan", VLAN: 100},
	{Name: "narrow-vlan", MTU: [2]int{9000, 9000}, VLAN: 100, VLANMTU: 1500},
	{Name: "bond", Bond: ActiveBackup},
	{Name: "bond-vlan", Bond: ActiveBackup, VLAN: 100},
	{Name: "bond-xor", Bond: Balanced},
	{Name: "ipv6", Family: IPv6},
	{Name: "link-local", Family: LinkLocal},
	{Name: "router", Router: true},
	{Name: "router-ipv6", Router: true, Family: IPv6, MTU: [2]int{9000, 1500}},
}

var networkModules = append([]control.Module{
	{Name: "rdma_ucm"}, {Name: "8021q"}, {Name: "bonding", Options: "max_bonds=0"}, {Name: "veth"}, {Name: "bridge"},
}, rxeDriver.Modules...)

// Hosts are two running guests with networks between them.
type Hosts struct {
	guests [2]*Guest
	plans  []networkPlan
}

// BootNetworks boots two guests that are joined by all the networks at once, each
// with cables, a subnet and devices of its own: the first has rxe0, and so on.
// The guests have no other devices.
func BootNetworks(ctx context.Context, first, second Config, networks ...Network) (*Hosts, error) {
	plans, cables, err := planNetworks(networks)
	if err != nil {
		return nil, err
	}
	configs := [2]Config{first, second}
	for side := range configs {
		if devices := configs[side].Devices; len(devices) > 0 && !slices.Equal(devices, []string{"rxe"}) {
			return nil, fmt.Errorf("cannot put %s on a network: only rxe sends frames", strings.Join(devices, ","))
		}
		configs[side].Devices = []string{testenv.NoDevice}
	}
	guests, err := bootJoined(ctx, configs, cables, false)
	if err != nil {
		return nil, err
	}
	h := &Hosts{guests, plans}
	if err := onBoth(func(side int) error { return h.build(ctx, side) }); err != nil {
		return nil, errors.Join(err, h.Close())
	}
	return h, nil
}

func (h *Hosts) build(ctx context.Context, side int) error {
	var complaints bytes.Buffer
	status, err := h.guests[side].Run(ctx, Command{Args: []string{"sh", "-ec", networkScript(h.plans, side)}, Stderr: &complaints})
	if err == nil && status != 0 {
		err = fmt.Errorf("build the networks of guest %d: status %d\n%s", side, status, &complaints)
	}
	return err
}

// Run is [Guest.Run] on side 0 or 1. The command finds its device on the named
// network, its address and the other side's in GOVERBS_TEST_DEVICE, _ADDR and
// _PEER. The two sides can run at once.
func (h *Hosts) Run(ctx context.Context, network string, side int, cmd Command) (int, error) {
	i := slices.IndexFunc(h.plans, func(p networkPlan) bool { return p.Name == network })
	if i < 0 {
		return 0, fmt.Errorf("these guests have no network %q", network)
	}
	cmd.Env = append(h.plans[i].environ(side), cmd.Env...)
	return h.guests[side].Run(ctx, cmd)
}

// Close ends both guests, as [Guest.Close] does.
func (h *Hosts) Close() error { return closeAll(h.guests) }
