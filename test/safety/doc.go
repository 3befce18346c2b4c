// Package safety has only tests. They hold every provider to the guarantees in
// docs/memory.md, through the public API, and put the library through the faults
// that a long-running program meets.
//
// With -soak, the tests that repeat something do so in full, and the random walk
// lasts as long as the flag says. With -seed, the walk starts from another seed.
package safety
