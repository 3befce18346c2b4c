//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
	"github.com/goverbs/goverbs/internal/rig/testenv"
)

// BootPair boots two guests that are joined by a private Ethernet link. The
// first device of each must be rxe, and sits on that link. Commands find the
// other guest's address in GOVERBS_TEST_PEER.
func BootPair(ctx context.Context, first, second Config) (a, b *Guest, err error) {
	guests, err := bootJoined(ctx, [2]Config{first, second}, 1, true)
	return guests[0], guests[1], err
}

// bootJoined boots two guests with cables between them, which each has as eth0,
// eth1 and so on.
func bootJoined(ctx context.Context, configs [2]Config, cables int, forDevice bool) (guests [2]*Guest, err error) {
	ends := [2]cableEnds{{side: 0, forDevice: forDevice}, {side: 1, forDevice: forDevice}}
	for range cables {
		a, b, err := socketPair()
		if err != nil {
			return guests, err
		}
		defer a.Close()
		defer b.Close()
		ends[0].sockets, ends[1].sockets = append(ends[0].sockets, a), append(ends[1].sockets, b)
	}
	err = onBoth(func(side int) (err error) {
		guests[side], err = boot(ctx, configs[side], &ends[side])
		return err
	})
	if err != nil {
		return [2]*Guest{}, errors.Join(err, closeAll(guests))
	}
	return guests, nil
}

// onBoth calls f for the two sides at once.
func onBoth(f func(side int) error) error {
	var wg sync.WaitGroup
	var errs [2]error
	for side := range errs {
		wg.Go(func() { errs[side] = f(side) })
	}
	wg.Wait()
	return errors.Join(errs[:]...)
}

func closeAll(guests [2]*Guest) (err error) {
	for _, g := range guests {
		if g != nil {
			err = errors.Join(err, g.Close())
		}
	}
	return err
}

// cableEnds are one guest's ends of the cables to another.
type cableEnds struct {
	sockets []*os.File
	side    int // 0 or 1
	// forDevice puts the guest's first device on the only cable. Otherwise the
	// cables are left for a [Network].
	forDevice bool
}

// firstHost returns the host number of a guest's first device; c may be nil.
func (c *cableEnds) firstHost() int {
	if c == nil {
		return 1
	}
	return 1 + c.side*maxAdapters
}

// plug returns the modules that the cables need, and what commands are told of them.
func (c *cableEnds) plug(m *Machine, hw hardware) (modules []control.Module, env []string, err error) {
	for i, socket := range c.sockets {
		m.AddArgs(
			"-netdev", fmt.Sprintf("socket,id=cable%d,fd=%d", i, m.AddFile(socket)),
			"-device", fmt.Sprintf("virtio-net-pci,netdev=cable%d,romfile=,mac=02:00:00:00:%02[1]x:%02x", i, c.firstHost()),
		)
	}
	modules = []control.Module{{Name: "virtio_net"}}
	if !c.forDevice {
		return append(modules, networkModules...), nil, nil
	}
	if len(hw.adapters) == 0 || hw.adapters[0].Link != control.SoftDummy {
		return nil, nil, errors.New("the first device of a joined guest must be rxe")
	}
	hw.adapters[0].Link = control.SoftCable
	peer := cableEnds{side: 1 - c.side}
	return modules, []string{testenv.PeerVar + "=" + addresses(peer.firstHost())[0].Addr().String()}, nil
}
