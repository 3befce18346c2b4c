package release

import (
	"bytes"
	"flag"
	"go/ast"
	"go/parser"
	"go/token"
	"go/types"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/gcexportdata"
)

var update = flag.Bool("update", false, "record additions to the API; an incompatible change still fails")

const apiDir = root + "/api"

func exportFile(importPath string) string {
	return filepath.Join(apiDir, strings.ReplaceAll(relative(importPath), "/", "-")+".export")
}

// export leaves out positions, which name files of the machine that made them.
func export(t *testing.T, pkg *types.Package) string {
	t.Helper()
	var data bytes.Buffer
	check(t, gcexportdata.Write(&data, token.NewFileSet(), pkg))
	return data.String()
}

func changesSince(t *testing.T, recorded string, pkg *types.Package) (incompatible, added []string) {
	t.Helper()
	old := types.NewPackage(pkg.Path(), pkg.Name())
	if recorded != "" {
		var err error
		old, err = gcexportdata.Read(strings.NewReader(recorded), token.NewFileSet(), map[string]*types.Package{}, pkg.Path())
		check(t, err)
	}
	for _, change := range apidiff.Changes(old, pkg).Changes {
		if change.Compatible {
			added = append(added, change.Message)
		} else {
			incompatible = append(incompatible, change.Message)
		}
	}
	return incompatible, added
}

// An addition fails too until it is recorded, since only then is it guarded.
func TestAPIStays(t *testing.T) {
	orphans, err := filepath.Glob(filepath.Join(apiDir, "*.export"))
	check(t, err)
	for _, p := range publicPackages(t) {
		file := exportFile(p.PkgPath)
		orphans = slices.DeleteFunc(orphans, func(f string) bool { return f == file })
		recorded, err := os.ReadFile(file)
		if !os.IsNotExist(err) {
			check(t, err)
		}
		switch incompatible, added := changesSince(t, string(recorded), p.Types); {
		case incompatible != nil:
			t.Errorf("%s would break its users:\n%s", p.PkgPath, strings.Join(incompatible, "\n"))
		case added == nil && recorded != nil:
		case *update:
			writeFile(t, file, export(t, p.Types))
		default:
			t.Errorf("%s has additions; if they are to stay for good, run make api:\n%s", p.PkgPath, strings.Join(added, "\n"))
		}
	}
	for _, file := range orphans {
		t.Errorf("the package of %s is gone", filepath.Base(file))
	}
}

func TestAPICheckSeesBreaks(t *testing.T) {
	compile := func(source string) *types.Package {
		files := token.NewFileSet()
		file, err := parser.ParseFile(files, "p.go", "package p;"+source, 0)
		check(t, err)
		pkg, err := new(types.Config).Check("p", files, []*ast.File{file}, nil)
		check(t, err)
		return pkg
	}
	const source = "const C = 1; type T struct{ A int }; func (T) M(int) {}"
	recorded := export(t, compile(source))
	for _, c := range []struct {
		old, new string
		breaks   bool
	}{
		{"C = 1", "C = 2", true},
		{"A int", "B int", true},
		{"M(int)", "M(uint)", true},
		{"A int", "A int; B []int", true},
		{"A int", "A, B int", false},
	} {
		incompatible, added := changesSince(t, recorded, compile(strings.Replace(source, c.old, c.new, 1)))
		if (incompatible != nil) != c.breaks || incompatible == nil && added == nil {
			t.Errorf("from %q to %q: incompatible %q, added %q", c.old, c.new, incompatible, added)
		}
	}
}
