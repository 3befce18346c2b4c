//go:build !linux

package netif

import (
	"errors"
	"net"
)

func listWithoutNetlink() ([]net.Interface, error) { return nil, errors.ErrUnsupported }

func addrsByNetlink() ([]Address, error) { return nil, errors.ErrUnsupported }

func addrsWithoutNetlink() ([]Address, error) { return nil, errors.ErrUnsupported }
