//go:build linux

package main

import (
	"slices"

	"github.com/goverbs/goverbs/internal/rig/guest"
)

const (
	everything  = "./..."
	cm          = "./cm"
	tool        = "./cmd/goverbs"
	toolParts   = "./cmd/goverbs/internal/..."
	doctor      = "./cmd/goverbs/internal/doctor"
	examples    = "./examples/..."
	rping       = "./examples/rping"
	conformance = "./test/conformance"
	model       = "./internal/sim/connectx"
	efaModel    = "./internal/sim/efa"
	efaProvider = "./provider/efa"
	container   = "./test/container"
	machine     = "./internal/rig/guest"
	interop     = "./test/interop"
	safety      = "./test/safety"
	mmio        = "./mmio"
	netlink     = "./netlink"
	rdmanet     = "./rdmanet"
	simulator   = "./uverbs/uverbstest"
	contract    = "./internal/driver"
)

// whole is every package that tests the library on a kernel's device, and then changes to that choice.
func whole(changes ...suite) []suite {
	return append([]suite{all(everything), none(model), none(efaModel), none(efaProvider), none(mmio), none(simulator), none(contract)}, changes...)
}

// Each provider runs everything on the newest kernel. Other rows leave out slow
// tests whose outcome their difference cannot change.
var (
	shortSafety  = except(safety, "Million", "CreateCloseCycles", "FaultAtEvery", "SpinningWait")
	shortInterop = except(interop, "Differential/sweep/(RC|UC|XRC|DC|lists)")
	shortTool    = except(tool, "Perf", "SelftestCatches", "PingPongPeerLeaves", "Cat")
	shortNetlink = except(netlink, "TenThousand")
	shortStreams = except(rdmanet, "Thousand")

	// What crosses the wire or the kernel's interface, for another byte order or word size.
	cmLayouts     = only(cm, "KernelSees", "PrivateData", "ReadDepths", "Retries", "Timers", "TOS", "MTUOptions", "Addresses", "Lookup", "DialUD", "Multicast")
	streamLayouts = only(rdmanet, "BothDirections", "HalfClose", "NoAllocations", "GreetingLayout")

	// A stream differs on InfiniBand only in how it is set up and ended.
	onInfiniBand = only(rdmanet, "BothDirections", "HalfClose", "CEndsItsStreamFirst", "CIsKilled", "SilentPeer", "ListenerClose")

	// What rests on how a kernel pins memory, checks credentials and removes devices.
	kernelSafety = only(safety, "Scavenger", "Madvise", "ReadOnlyMappings", "MappingPast", "MemoryThatTheCPU", "OffHeapWithout", "IOVA",
		"LockedMemory", "PrivilegeDrop", "CloseLetsSoftRoCE")

	modelProfile = only(model, "Profile", "PingPong")
)

// What in the conformance suite a trait of the adapter bears on.
var (
	doorbells = []string{"Batch", "RingWrap", "Shared", "SingleOwner", "Wake", "Wait", "Window", "NoAllocation"}
	polling   = []string{"EntrySizes", "Resize", "RequestFailure", "Overrun", "SRQ", "Timestamps", "Datagram"}
	paths     = []string{"Connect", "Datagram", "LIDs", "Multicast", "ModifyAndQuery", "Refused", "ReplyTo"}
	ports     = []string{"TwoPorts", "Partitions", "LinkDown", "AgreesWithSysfs"}
	atomics   = []string{"Unsupported", "Atomics", "Connect", "ModifyAndQuery", "Refused", "Region", "Window"}
)

func conforms(tests ...[]string) suite {
	return only(conformance, append(slices.Concat(tests...), "GuestProfile", "Transfer")...)
}

// The longest rows come first, so that the guests finish together.
var matrix = []row{
	{kernel: "6.12", device: "rxe", suites: whole()},
	{kernel: "6.12", device: "mlx5", suites: whole(shortStreams)},
	{kernel: "6.1", device: "rxe", suites: whole(shortSafety, shortTool, shortNetlink, shortStreams)},
	{kernel: "6.1", device: "mlx5", suites: []suite{
		all(conformance), shortInterop, shortSafety, shortTool, all(toolParts), all(netlink), all(container),
		except(cm, "OneRegion", "Fault"), all(rping), streamLayouts,
	}},
	{kernel: "6.12", device: "mlx5-ib", suites: []suite{
		all(conformance), shortInterop, shortTool, all(examples),
		except(cm, "OneRegion", "Fault", "Stalled", "Credentials"), onInfiniBand,
		all(toolParts), all(netlink), shortSafety, // last, since they move or remove the adapter, which comes back without its addresses
	}},
	{kernel: "6.12", device: "mlx5-realtime,mlx5", cpus: 2, suites: []suite{all(conformance), all(model)}},

	// The ends of the range of kernels.
	{kernel: guest.Backports, device: "rxe", suites: []suite{
		all(machine), all(conformance), except(cm, "OneRegion", "Fault", "Stalled", "NothingWaits", "LookupsThatWait"), shortNetlink,
		streamLayouts, kernelSafety, all(container), all(doctor),
	}},
	{kernel: guest.Backports, device: "mlx5", suites: []suite{
		all(conformance), cmLayouts, shortNetlink, streamLayouts, kernelSafety, modelProfile,
	}},
	{kernel: "5.10", device: "mlx5", suites: []suite{
		all(conformance), cmLayouts, shortNetlink, streamLayouts, kernelSafety, all(container), all(doctor), modelProfile,
	}},
	{kernel: "5.10", device: "rxe", suites: []suite{only(doctor, "OldSoftRoCE")}},

	// The model's own tests want an adapter that other packages have not altered.
	{kernel: "6.12", device: "mlx5-ib", suites: []suite{except(model, "Perftest")}},
	{kernel: "6.1", device: "mlx5", suites: []suite{except(model, "Pyverbs", "Perftest")}},

	// With one processor for goroutines, the test of spinning has no race to show.
	{kernel: "6.12", device: "rxe", cpus: 2, race: true, suites: []suite{
		except(safety, "SpinningWait"), only(conformance, "RemoteIO"),
		only(cm, "Close", "Closing", "Disconnect", "Interrupted", "NextSurvives", "SharedDevice", "OneRegion", "LookupsThatWait", "RxeAdded", "RemoteAccess"),
		only(rdmanet, "BuffersAreUnlocked", "HalfClose", "Closing", "BothEnds", "ReadDeadline", "WritesDoNot", "Listener", "Stalled", "SilentPeer", "CIsKilled", "DeviceRemoval"),
	}},
	{kernel: "6.12", device: "mlx5", cpus: 2, race: true, suites: []suite{except(safety, "SpinningWait")}},

	// Big-endian, 64 KiB pages, and 32 bits.
	{arch: "s390x", kernel: "6.1", device: "rxe", suites: []suite{all(machine), all(conformance), shortNetlink, cmLayouts, streamLayouts}},
	{arch: "ppc64le", kernel: "6.12", device: "rxe", suites: []suite{
		all(machine), all(conformance), shortNetlink, cmLayouts, streamLayouts,
		only(safety, "Scavenger", "Madvise", "ReadOnlyMappings", "MappingPast", "WhatTheCaller", "LockedMemory"),
	}},
	{arch: "arm64", kernel: "6.12", device: "rxe", suites: []suite{all(machine), all(conformance), streamLayouts}},
	{arch: "386", kernel: "6.12", device: "rxe", suites: []suite{
		all(machine), all(conformance), shortNetlink, cmLayouts, streamLayouts, only(safety, "Absurd", "Bounds", "Mangled", "RandomWalk"),
	}},
	{arch: "arm", kernel: "6.12", device: "rxe", suites: []suite{
		conforms(atomics, []string{"NoAllocation", "SRQ", "Datagram"}), streamLayouts, only(mmio, "OffsetBeyond32Bits"),
	}},

	// Other adapters, and none.
	{kernel: "6.1", device: "mlx5-2port", suites: []suite{conforms(paths, ports), only(container, "OpenChoosesThePort"), only(model, "Profile", "PingPong", "Libmlx5", "IPoIB", "Rebind")}},
	{kernel: "6.12", device: "mlx5-grh", suites: []suite{conforms(paths), only(model, "Profile", "PingPong", "RPing")}},
	{kernel: "6.12", device: "mlx5-nowc", suites: []suite{conforms(doorbells), modelProfile}},
	{kernel: "6.12", device: "mlx5-fewuars", suites: []suite{conforms(doorbells), modelProfile}},
	{kernel: "6.12", device: "mlx5-uar4k", suites: []suite{conforms(doorbells), only(interop, "Differential/mix/RawPacket", "Peer/frames"), modelProfile}},
	{kernel: "6.1", device: "mlx5-noatomic", suites: []suite{conforms(atomics), modelProfile}},
	{kernel: "6.12", device: "mlx5-pciatomic", suites: []suite{only(conformance, "GuestProfile", "Atomics"), modelProfile}},
	{kernel: "6.12", device: "mlx5-ece", suites: []suite{conforms(paths), only(cm, "ECE"), only(model, "Profile", "PingPong", "RPing")}},
	{kernel: "6.12", device: "rxe,mlx5", suites: []suite{only(cm, "TwoDevices", "Mlx5Removed")}},
	{kernel: "6.12", device: "mlx5", env: []string{"GOVERBS_CONSERVATIVE=1"}, suites: []suite{conforms(doorbells, polling)}},
	{arch: "386", kernel: "6.12", device: "mlx5", suites: []suite{only(mmio, "AdapterIsRefused", "OffsetBeyond32Bits")}},
	{kernel: "6.12", device: "efa,efa", suites: []suite{all(efaProvider), all(efaModel), all(conformance), all(interop), all(safety)}},
	{kernel: "6.12", device: "siw", suites: []suite{
		only(machine, "SoftIWARP"), all(conformance), all(interop), all(safety), except(cm, "OneRegion"), shortStreams, all(rping), only(doctor, "IWARP"),
	}},
	{kernel: "6.12", device: "none", suites: []suite{only(conformance, "NoDevice"), all(doctor)}},
}

// Under qemu-user, mlx5 rings its doorbells on simulated devices. Where it has no
// barriers, the providers' own tests show what byte order and word size change.
var (
	doorbellPackages = []string{mmio, conformance}
	layoutPackages   = []string{mmio, conformance, "./internal/sim/plainmlx5", "./provider/..."}
)

var hostRows = []hostRow{
	{race: true},
	{boot: true},
	{module: "bench", cgo: true},
	{module: "test/release"},
	{module: "test/netcompat"},
	{module: "test/netcompat", device: "rxe"},
	{module: "test/netcompat", device: "mlx5"},

	{arch: "arm64", emulator: "qemu-aarch64", packages: doorbellPackages},
	{arch: "ppc64le", emulator: "qemu-ppc64le -p 65536", packages: doorbellPackages},
	{arch: "riscv64", emulator: "qemu-riscv64", packages: doorbellPackages},
	{arch: "s390x", emulator: "qemu-s390x", packages: layoutPackages},
	{arch: "arm", emulator: "qemu-arm", packages: layoutPackages},
}
