//go:build linux

package main

// A row is one boot of a guest, and the tests to run in it.
type row struct {
	kernel   string
	device   string   // profiles, joined by commas
	cpus     int      // one by default
	env      []string // KEY=value
	race     bool
	packages []string // patterns relative to the module; all by default
	run      string   // as for go test -run
}

var matrix = []row{
	{kernel: "6.1", device: "rxe"},
	{kernel: "6.12", device: "rxe"},
}
