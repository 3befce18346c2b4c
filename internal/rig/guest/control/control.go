// Package control defines what the host and a guest's init say to each other.
// All of it is encoded with encoding/gob.
package control

import "net/netip"

const (
	// SetupFile is where the initramfs holds the [Setup].
	SetupFile = "setup"
	// Port names the virtio serial port that carries each [Request] and [Reply].
	Port = "control"
	// RootTag is the 9p mount tag of the host's root.
	RootTag = "root"
	// ShareTag is the 9p mount tag of the writable directory.
	ShareTag = "share"
	// Scratch is a tmpfs in the guest, and its TMPDIR.
	Scratch = "/run/scratch"
)

// Setup says how to prepare a guest.
type Setup struct {
	Modules   []Module // files of the initramfs, in load order
	ModuleDir string   // the host directory to show as /lib/modules
	Share     string   // the host directory to mount writable, if any
	Userland  string   // the host directory with a foreign guest's programs, if any
	Adapters  []Adapter
}

// UserlandDirs are the directories of /usr that [Setup.Userland] replaces.
var UserlandDirs = []string{"bin", "sbin", "lib", "lib64"}

// A Module is a kernel module and its parameters.
type Module struct {
	Name    string
	Options string
	// Optional leaves the module out on a kernel that lacks it.
	Optional bool
}

// A Link is what lies beneath an RDMA device.
type Link int

// The links that init can set up.
const (
	SoftDummy   Link = iota // rxe on a dummy interface
	SoftCable               // rxe on the virtio interface that leads to another guest
	SoftIWARP               // siw on a dummy interface
	RoCE                    // an adapter with a network interface of its own
	InfiniBand              // an adapter whose interface is IPoIB's
	NoInterface             // an adapter without one, such as an EFA
)

// An Adapter is one RDMA device of a guest.
type Adapter struct {
	Profile string // the name by which it was asked for
	Name    string // the kernel's name, such as rxe0
	Link    Link
	Addrs   []netip.Prefix // IPv4, then IPv6
}

// A Request starts a command or, if Quit is set, sends SIGQUIT to the running one.
type Request struct {
	Args []string
	Env  []string
	Dir  string
	Quit bool
}

// A Reply carries output of the running command, or ends the boot or a command.
type Reply struct {
	Stdout, Stderr []byte

	Done   bool
	Status int    // as a shell reports it
	Err    string // a failure of the guest, not of the command
}
