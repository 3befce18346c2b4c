// Package container holds the tests of what docs/containers.md promises. They build
// containers from the kernel's own parts, and so run only in disposable guests.
package container
