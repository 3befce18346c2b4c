// Package network runs cm, rdmanet and plain Connect between two guests, on each
// kind of network that the guest runner builds.
package network
