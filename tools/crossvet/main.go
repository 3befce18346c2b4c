// Crossvet is go vet from source alone. It type-checks packages with their tests and
// all that they import, and so needs no standard library compiled for GOOS and GOARCH.
package main

import (
	"golang.org/x/tools/go/analysis/multichecker"
	"golang.org/x/tools/go/analysis/suite/vet"
)

func main() { multichecker.Main(vet.Suite...) }
