//go:build !linux

package netif

import (
	"errors"
	"net"
)

func listWithoutNetlink() ([]net.Interface, error) { return nil, errors.ErrUnsupported }

func addrsByNetlink() ([]Address, error) { return nil, errors.ErrUnsupported }

func addrsWithoutNetlink() ([]Address, error) { return nil, errors.ErrUnsupported }

// MTU is only for Linux.
func MTU(int) (int, error) { return 0, errors.ErrUnsupported }
