// Package interop holds the tests that set this library against libibverbs: as
// its peer on any device, and in its place on the ConnectX model.
package interop
