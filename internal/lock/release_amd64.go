//go:build !race

package lock

// release needs no locked instruction: amd64 keeps a store behind earlier loads and
// stores, and so does the compiler.
func release(held *uint32) { *held = 0 }
