package netlink

import "context"

// For the tests that run against a kernel.
var (
	CompletePorts = (*Conn).completePorts
	Within        = within
)

// AskOfLinux99 sends the last command that a header can name, which no kernel has.
func AskOfLinux99(ctx context.Context, c *Conn, device DeviceIndex) error {
	_, err := list(ctx, c, request{what: "ask", command: 1<<10 - 1, device: some(device), since: "99"}, decodeDevice)
	return err
}
