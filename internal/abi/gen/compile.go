package main

import (
	"debug/dwarf"
	"debug/elf"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing/fstest"
)

// macroPrefix marks the enumerators through which macros reach the debug
// information.
const macroPrefix = "MACRO_"

// declarations is what the headers declare for one architecture.
type declarations struct {
	structs   map[string]*dwarf.StructType
	constants []*dwarf.EnumValue
}

// scaffold stands in for the headers that a kernel build would supply.
func scaffold() fstest.MapFS {
	var unit strings.Builder
	for _, header := range headers {
		fmt.Fprintf(&unit, "#include <%s>\n", header)
	}
	for _, macro := range macros {
		fmt.Fprintf(&unit, "enum { %s%s = %[2]s };\n", macroPrefix, macro)
	}
	files := fstest.MapFS{
		"unit.c":                 {Data: []byte(unit.String())},
		"linux/compiler.h":       {},
		"linux/compiler_types.h": {},
		"asm/byteorder.h":        {},
	}
	for _, name := range []string{"types", "bitsperlong", "posix_types", "ioctl"} {
		files["asm/"+name+".h"] = &fstest.MapFile{Data: fmt.Appendf(nil, "#include <asm-generic/%s.h>\n", name)}
	}
	return files
}

func compile(uapi, target string) (*declarations, error) {
	dir, err := os.MkdirTemp("", "abi")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	if err := os.CopyFS(dir, scaffold()); err != nil {
		return nil, err
	}
	object := filepath.Join(dir, "unit.o")
	clang := exec.Command("clang", "-target", target, "-c", "-gdwarf-4", "-fno-eliminate-unused-debug-types",
		"-nostdinc", "-I", dir, "-I", uapi, "-D__EXPORTED_HEADERS__", "-D__user=", "-o", object, filepath.Join(dir, "unit.c"))
	if out, err := clang.CombinedOutput(); err != nil {
		return nil, fmt.Errorf("clang: %w\n%s", err, out)
	}
	file, err := elf.Open(object)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := file.DWARF()
	if err != nil {
		return nil, err
	}
	return collect(data)
}

func collect(data *dwarf.Data) (*declarations, error) {
	found := &declarations{structs: map[string]*dwarf.StructType{}}
	for reader := data.Reader(); ; {
		entry, err := reader.Next()
		if entry == nil {
			return found, err
		}
		if entry.Tag != dwarf.TagStructType && entry.Tag != dwarf.TagEnumerationType {
			continue
		}
		declared, err := data.Type(entry.Offset)
		if err != nil {
			return nil, err
		}
		switch declared := declared.(type) {
		case *dwarf.StructType:
			found.structs[declared.StructName] = declared
		case *dwarf.EnumType:
			found.constants = append(found.constants, declared.Val...)
		}
	}
}
