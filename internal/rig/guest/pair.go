//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"

	"github.com/goverbs/goverbs/internal/rig/guest/control"
)

// BootPair boots two guests that are joined by a private Ethernet link. The
// first device of each must be rxe, and sits on that link. Commands find the
// other guest's address in GOVERBS_TEST_PEER.
func BootPair(ctx context.Context, first, second Config) (a, b *Guest, err error) {
	endA, endB, err := socketPair()
	if err != nil {
		return nil, nil, err
	}
	defer endA.Close()
	defer endB.Close()

	const hostA, hostB = 1, 1 + maxAdapters
	var wg sync.WaitGroup
	var errA, errB error
	wg.Go(func() { a, errA = boot(ctx, first, &cableEnd{endA, hostA, hostB}) })
	wg.Go(func() { b, errB = boot(ctx, second, &cableEnd{endB, hostB, hostA}) })
	wg.Wait()
	if err = errors.Join(errA, errB); err == nil {
		return a, b, nil
	}
	for _, g := range []*Guest{a, b} {
		if g != nil {
			err = errors.Join(err, g.Close())
		}
	}
	return nil, nil, err
}

// A cableEnd is one guest's end of a link, with the host numbers of both.
type cableEnd struct {
	socket     *os.File
	host, peer int
}

// firstHost returns the host number of a guest's first device; c may be nil.
func (c *cableEnd) firstHost() int {
	if c == nil {
		return 1
	}
	return c.host
}

func (c *cableEnd) peerAddr() netip.Addr { return addresses(c.peer)[0].Addr() }

func (c *cableEnd) plug(m *Machine, hw hardware) error {
	if len(hw.adapters) == 0 || hw.adapters[0].Link != control.SoftDummy {
		return errors.New("the first device of a joined guest must be rxe")
	}
	hw.adapters[0].Link = control.SoftCable
	m.AddArgs(
		"-netdev", fmt.Sprint("socket,id=cable,fd=", m.AddFile(c.socket)),
		"-device", fmt.Sprintf("virtio-net-pci,netdev=cable,romfile=,mac=02:00:00:00:00:%02x", c.host),
	)
	return nil
}
