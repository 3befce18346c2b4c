package netif

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// procNet describes the calling thread's namespace. Unlike /proc/net, it is there
// under systemd's ProcSubset=pid.
const procNet = "/proc/thread-self/net/"

// A socket is a handle for the ioctls of netdevice(7), which any family answers.
type socket int

// withSocket takes one of a pair, since a process may be allowed no family at all.
func withSocket(use func(socket) error) error {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[0])
	defer unix.Close(pair[1])
	return use(socket(pair[0]))
}

func listWithoutNetlink() (interfaces []net.Interface, err error) {
	statistics, err := os.ReadFile(procNet + "dev")
	if err != nil {
		return nil, fmt.Errorf("%w; allow AF_NETLINK, or mount /proc", err)
	}
	err = withSocket(func(s socket) error {
		for line := range strings.Lines(string(statistics)) {
			name, _, isInterface := strings.Cut(line, ":")
			if !isInterface {
				continue
			}
			ifi, err := s.describe(strings.TrimLeft(name, " "))
			if errors.Is(err, unix.ENODEV) {
				continue // It has just gone.
			} else if err != nil {
				return err
			}
			interfaces = append(interfaces, ifi)
		}
		return nil
	})
	return interfaces, err
}

// MTU returns that of the interface with the given index, without listing the others.
func MTU(index int) (mtu int, err error) {
	err = withSocket(func(s socket) error {
		var request unix.Ifreq
		request.SetUint32(uint32(index))
		// The first answer, the name, is the second's question.
		for _, command := range []uint{unix.SIOCGIFNAME, unix.SIOCGIFMTU} {
			if err := unix.IoctlIfreq(int(s), command, &request); err != nil {
				return os.NewSyscallError("ioctl", err)
			}
		}
		mtu = int(request.Uint32())
		return nil
	})
	return mtu, err
}

var flags = map[uint16]net.Flags{
	unix.IFF_UP: net.FlagUp, unix.IFF_BROADCAST: net.FlagBroadcast, unix.IFF_LOOPBACK: net.FlagLoopback,
	unix.IFF_POINTOPOINT: net.FlagPointToPoint, unix.IFF_MULTICAST: net.FlagMulticast, unix.IFF_RUNNING: net.FlagRunning,
}

func (s socket) describe(name string) (net.Interface, error) {
	request, err := unix.NewIfreq(name)
	if err != nil {
		return net.Interface{}, err
	}
	ifi := net.Interface{Name: name}
	for command, store := range map[uint]func(){
		unix.SIOCGIFINDEX:  func() { ifi.Index = int(request.Uint32()) },
		unix.SIOCGIFMTU:    func() { ifi.MTU = int(request.Uint32()) },
		unix.SIOCGIFFLAGS:  func() { ifi.Flags = decodeFlags(request.Uint16()) },
		unix.SIOCGIFHWADDR: func() { ifi.HardwareAddr = hardwareAddr(request) },
	} {
		if err := unix.IoctlIfreq(int(s), command, request); err != nil {
			return net.Interface{}, os.NewSyscallError("ioctl", err)
		}
		store()
	}
	return ifi, nil
}

func decodeFlags(bits uint16) (decoded net.Flags) {
	for bit, flag := range flags {
		if bits&bit != 0 {
			decoded |= flag
		}
	}
	return decoded
}

// sockaddrData returns what follows the family in an answer that is a sockaddr.
func sockaddrData(answer *unix.Ifreq) []byte {
	const familySize = 2
	// Sound: Ifreq is the kernel's struct ifreq, which holds no pointers.
	return unsafe.Slice((*byte)(unsafe.Pointer(answer)), unsafe.Sizeof(*answer))[unix.IFNAMSIZ+familySize:]
}

func hardwareAddr(answer *unix.Ifreq) net.HardwareAddr {
	const macLength = 6
	switch answer.Uint16() {
	case unix.ARPHRD_ETHER:
		return bytes.Clone(sockaddrData(answer)[:macLength])
	case unix.ARPHRD_INFINIBAND:
		// It is too long for the answer. Without sysfs, it stays unknown.
		text, _ := os.ReadFile("/sys/class/net/" + answer.Name() + "/address")
		addr, _ := net.ParseMAC(strings.TrimSpace(string(text)))
		return addr
	}
	return nil
}
