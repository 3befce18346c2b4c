package cm

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"

	"github.com/goverbs/goverbs/internal/cmid"
	"github.com/goverbs/goverbs/internal/ucma"
	"github.com/goverbs/goverbs/netlink"
)

// newID creates an ID for a local address and a peer's, either of which may be zero. It
// is the kernel's unless one is claimed. The rest of the package does not know whose it is.
func newID(space cmid.PortSpace, local, remote netip.Addr) (cmid.ID, error) {
	if manager, ok := cmid.Claimant(local, remote); ok {
		return manager(space)
	}
	return newKernelID(space)
}

func newKernelID(space cmid.PortSpace) (cmid.ID, error) {
	id, err := ucma.New(space)
	if !errors.Is(err, fs.ErrNotExist) {
		return id, err
	}
	if err := loadModule(); err != nil {
		return nil, fmt.Errorf("%s is missing, and the kernel needs its rdma_ucm module; run `modprobe rdma_ucm`: %w", ucma.NodePath, err)
	}
	id, err = ucma.New(space)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; in a container, pass the device node in", err)
	}
	return id, err
}

// loadModule asks for the node's number, which makes the kernel load rdma_ucm. That
// takes netlink, which may be forbidden, so it first looks whether there is any need.
func loadModule() error {
	if _, err := os.Stat("/sys/class/misc/rdma_cm"); err == nil {
		return nil
	}
	conn, err := netlink.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.RDMACM(context.Background())
	return err
}
