package layout

import (
	"go/parser"
	"go/token"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"testing"
)

// read parses the files itself, since go list sees only one platform and one module.
func read(root fs.FS) (repository, error) {
	const module = "github.com/goverbs/goverbs/"
	r := repository{}
	return r, fs.WalkDir(root, ".", func(name string, entry fs.DirEntry, err error) error {
		switch base := path.Base(name); {
		case err != nil:
			return err
		case entry.IsDir() && name != "." && (base == "testdata" || base[0] == '.' || base[0] == '_'):
			return fs.SkipDir
		case path.Ext(name) != ".go":
			return nil
		}
		text, err := fs.ReadFile(root, name)
		if err != nil {
			return err
		}
		file, err := parser.ParseFile(token.NewFileSet(), name, text, parser.SkipObjectResolution)
		if err != nil {
			return err
		}
		p := r[path.Dir(name)]
		imports := &p.testImports
		if !strings.HasSuffix(name, "_test.go") {
			imports, p.declares = &p.imports, p.declares || len(file.Decls) > 0
		}
		for _, spec := range file.Imports {
			imported, ours := strings.CutPrefix(strings.Trim(spec.Path.Value, "\"`"), module)
			if ours && !slices.Contains(*imports, imported) {
				*imports = append(*imports, imported)
			}
		}
		r[path.Dir(name)] = p
		return nil
	})
}

func TestImportsPointOneWay(t *testing.T) {
	r, err := read(os.DirFS("../.."))
	if err != nil {
		t.Fatal(err)
	}
	for _, fault := range r.faults() {
		t.Error(fault)
	}
	if linked := r.linked("rdmanet"); !slices.Contains(linked, "mmio") {
		t.Errorf("imports were missed: rdmanet links only %q", linked)
	}
}

func TestEachRuleBites(t *testing.T) {
	imports := func(names ...string) pkg { return pkg{imports: names} }
	for want, r := range map[string]repository{
		"internal/new is in no part":            {"internal/new": {}},
		"may not import internal/sim/simkernel": {"uverbs": imports("internal/sim/simkernel")},
		"may not import internal/rig/need":      {"internal/sim/connectx": imports("internal/rig/need")},
		"may not import uverbs/uverbstest":      {"cmd/goverbs": imports("uverbs/uverbstest")},
		"may not import netlink":                {"internal/ucma": imports("netlink")},
		"may not import cm":                     {"uverbs": imports("cm")},
		"may not import internal/abi":           {"examples/hello": imports("internal/abi")},
		"may not link internal/rig/testenv":     {"cm": imports("internal/sys"), "internal/sys": imports("internal/rig/testenv")},
		"may not import the suite test/safety":  {"cm": {testImports: []string{"test/safety"}}},
		"declares nothing":                      {"test/safety": {declares: true}},
	} {
		if got := strings.Join(r.faults(), "\n"); !strings.Contains(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
