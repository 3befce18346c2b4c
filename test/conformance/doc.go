// Package conformance holds every provider to the same behaviour, through the
// public API alone. It has only tests. They run on package uverbstest's simulated
// devices, unless they are in a guest or aimed at an adapter:
//
//	GOVERBS_TEST_DEVICE=mlx5_0 go test ./test/conformance
//
// Both ends of every connection are on that adapter. The cases that alter the
// system, by adding addresses or taking a link down, run only in a guest.
package conformance
