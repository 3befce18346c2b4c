// Package rdmanet is net.Conn and net.Listener over RDMA, addressed like TCP.
//
//	listener, err := rdmanet.Listen(":7471")
//	conn, err := rdmanet.Dial(ctx, "192.0.2.1:7471")
//
// It speaks the stream protocol of librdmacm's rsockets, so a C program that uses
// those, or runs under librspreload, can be either end. A TCP socket cannot.
//
// The package needs Linux's connection manager and a device with an IP address,
// which may be Soft-RoCE. On any system, it also runs at the addresses of package
// uverbstest's simulated adapters. It imports the providers itself.
//
// # Security
//
// RDMA is neither authenticated nor encrypted: use crypto/tls on top, as with TCP.
// Each connection has a protection domain of its own, in which the peer can write
// the connection's incoming data and nothing else. A peer that breaks the protocol
// ends its connection with an error that matches [syscall.EPROTO].
package rdmanet
