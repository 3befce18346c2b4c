// Command gen writes package abi from the kernel's UAPI headers.
//
// It has clang compile the headers for each of Go's Linux architectures and
// reads the debug information. One Go source must come out of all of them,
// and Go must lay it out as clang does on each.
package main

import (
	"bytes"
	"flag"
	"fmt"
	"log"
	"maps"
	"os"
	"slices"
)

func main() {
	uapi := flag.String("uapi", "", "the kernel's include/uapi `directory`")
	output := flag.String("o", "zabi.go", "output `file`")
	flag.Parse()
	if err := generate(*uapi, *output); err != nil {
		log.Fatal(err)
	}
}

func generate(uapi, output string) error {
	var source []byte
	for _, arch := range slices.Sorted(maps.Keys(targets)) {
		declared, err := compile(uapi, targets[arch])
		if err != nil {
			return fmt.Errorf("%s: %w", arch, err)
		}
		file, err := translate(declared)
		if err != nil {
			return fmt.Errorf("%s: %w", arch, err)
		}
		if source != nil && !bytes.Equal(source, file.source) {
			return fmt.Errorf("%s: the ABI differs from that of other architectures", arch)
		}
		source = file.source
		if err := file.verify(arch); err != nil {
			return fmt.Errorf("%s: %w", arch, err)
		}
	}
	// A build that runs beside make lint must not find the file half written.
	if old, err := os.ReadFile(output); err == nil && bytes.Equal(old, source) {
		return nil
	}
	return os.WriteFile(output, source, 0o644)
}
