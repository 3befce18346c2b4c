package netlink

// For the tests that run against a kernel.
var (
	CompletePorts = (*Conn).completePorts
	Within        = within
)
