// Package cm connects queue pairs by IP address, through the kernel's RDMA
// connection manager. Its peers may be any programs on librdmacm.
//
// [Dial] is the short way to a connection. To post receives or register memory
// first, or to supply the PD, CQs and SRQ, take the steps one at a time:
//
//	client: [Resolve], [Route.NewQP], [Route.Connect]
//	server: [Listen], [Listener.Next], [Request.NewQP], [Request.Accept] or [Request.Reject]
//
// [ListenUD] and [DialUD] are for datagrams and multicast.
//
// A context limits only the call that it is given to. Private data is copied.
//
// # Devices
//
// By default, all connections on a device share one [uverbs.Device]. It stays open
// while a connection or anything made from it is open, and then closes itself. Do
// not close it: that would end every connection on it. [NewPD] reaches it before there
// is a peer. The package imports every provider.
//
// # Limits
//
// The package needs Linux and /dev/infiniband/rdma_cm, and works in the network
// namespace of the process, whatever that of the calling thread. Each connection
// takes a file descriptor, and all together take one thread. They go on working
// after a change of user, if the new one may open the device nodes. Nothing is
// authenticated or encrypted.
//
// At the addresses of package uverbstest's simulated adapters, it runs on any system.
package cm

import _ "github.com/goverbs/goverbs/provider/all" // The route decides the device.
