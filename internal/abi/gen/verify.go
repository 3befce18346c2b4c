package main

import (
	"fmt"
	"go/ast"
	"go/importer"
	"go/parser"
	"go/token"
	"go/types"
	"slices"
)

// verify checks that Go on arch gives every type the size and offsets of C.
func (f *goFile) verify(arch string) error {
	const handWritten = "\nfunc View[T any]([]byte) *T { return nil }\n"
	files := token.NewFileSet()
	parsed, err := parser.ParseFile(files, "zabi.go", string(f.source)+handWritten, 0)
	if err != nil {
		return err
	}
	sizes := types.SizesFor("gc", arch)
	config := types.Config{Importer: importer.ForCompiler(files, "source", nil), Sizes: sizes}
	pkg, err := config.Check("abi", files, []*ast.File{parsed}, nil)
	if err != nil {
		return err
	}
	for name, want := range f.layouts {
		structure := pkg.Scope().Lookup(name).Type().Underlying().(*types.Struct)
		if size := sizes.Sizeof(structure); size != want.size {
			return fmt.Errorf("%s has %d bytes in Go and %d in C", name, size, want.size)
		}
		fields := slices.Collect(structure.Fields())
		for i, offset := range sizes.Offsetsof(fields) {
			if field := fields[i].Name(); field != "_" && offset != want.offsets[field] {
				return fmt.Errorf("%s.%s is at %d in Go and %d in C", name, field, offset, want.offsets[field])
			}
		}
	}
	return nil
}
