package netif

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"strings"
	"structs"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

func addrsByNetlink() (addrs []Address, err error) {
	dump, err := syscall.NetlinkRIB(unix.RTM_GETADDR, unix.AF_UNSPEC)
	if err != nil {
		return nil, os.NewSyscallError("netlink", err)
	}
	messages, err := syscall.ParseNetlinkMessage(dump)
	if err != nil {
		return nil, err
	}
	for _, message := range messages {
		if message.Header.Type != unix.RTM_NEWADDR {
			continue
		}
		var header unix.IfAddrmsg
		if _, err := binary.Decode(message.Data, binary.NativeEndian, &header); err != nil {
			return nil, err
		}
		attrs, err := syscall.ParseNetlinkRouteAttr(&message)
		if err != nil {
			return nil, err
		}
		a := Address{Interface: int(header.Index), Deprecated: header.Flags&unix.IFA_F_DEPRECATED != 0}
		for _, attr := range attrs {
			// Beside IFA_LOCAL, IFA_ADDRESS is the other end of a point-to-point link.
			if attr.Attr.Type == unix.IFA_LOCAL || attr.Attr.Type == unix.IFA_ADDRESS && !a.IP.IsValid() {
				a.IP, _ = netip.AddrFromSlice(attr.Value) // Another family's stays invalid.
			}
		}
		addrs = append(addrs, a)
	}
	return addrs, nil
}

func addrsWithoutNetlink() ([]Address, error) {
	addrs, err := readIPv6()
	if err != nil {
		return nil, err
	}
	err = withSocket(func(s socket) error {
		entries, err := s.listIPv4()
		for _, entry := range entries {
			ip, notIPv4 := entry.Inet4Addr()
			if notIPv4 != nil {
				continue
			}
			addr := netip.AddrFrom4([4]byte(ip))
			// The kernel takes a label, such as eth0:1, for its interface's name.
			if unix.IoctlIfreq(int(s), unix.SIOCGIFINDEX, &entry) == nil {
				addrs = append(addrs, Address{IP: addr, Interface: int(entry.Uint32())})
			}
		}
		return err
	})
	return addrs, err
}

func readIPv6() (addrs []Address, err error) {
	table, err := os.ReadFile(procNet + "if_inet6")
	if err != nil && !errors.Is(err, fs.ErrNotExist) { // The kernel may lack IPv6.
		return nil, err
	}
	for line := range strings.Lines(string(table)) {
		var digits string
		var index, prefix, scope, flags int
		if _, err := fmt.Sscanf(line, "%s %x %x %x %x", &digits, &index, &prefix, &scope, &flags); err != nil {
			return nil, fmt.Errorf("%sif_inet6 has the line %q: %w", procNet, line, err)
		}
		raw, _ := hex.DecodeString(digits)
		ip, _ := netip.AddrFromSlice(raw) // What is no address stays invalid.
		addrs = append(addrs, Address{IP: ip, Interface: index, Deprecated: flags&unix.IFA_F_DEPRECATED != 0})
	}
	return addrs, nil
}

// listIPv4 returns an entry for each IPv4 address.
func (s socket) listIPv4() ([]unix.Ifreq, error) {
	const entrySize = int(unsafe.Sizeof(unix.Ifreq{}))
	// The kernel fills what room there is, and does not say if it had more.
	for room := 16; ; room *= 4 {
		entries := make([]unix.Ifreq, room)
		ifconf := struct {
			_       structs.HostLayout
			size    int32
			entries *unix.Ifreq
		}{size: int32(room * entrySize), entries: &entries[0]}
		// Sound: converted in the call, so ifconf and its entries stay alive and in place.
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(s), unix.SIOCGIFCONF, uintptr(unsafe.Pointer(&ifconf)))
		if errno != 0 {
			return nil, os.NewSyscallError("ioctl", errno)
		}
		if n := int(ifconf.size) / entrySize; n < room {
			return entries[:n], nil
		}
	}
}
