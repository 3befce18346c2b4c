// Package netcompat tests that software written for TCP runs over rdmanet unchanged.
// It is a module of its own, so that users of the library do not depend on gRPC.
package netcompat
