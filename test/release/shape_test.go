package release

import (
	"go/ast"
	"go/types"
	"slices"
	"strings"
	"testing"
)

// A literal without field names would stop compiling when its struct gains a field.
func TestStructsCanGainFields(t *testing.T) {
	complete := []string{"netlink.Optional"}
	for _, p := range publicPackages(t) {
		for _, name := range p.Types.Scope().Names() {
			object, ok := p.Types.Scope().Lookup(name).(*types.TypeName)
			if !ok || !object.Exported() || slices.Contains(complete, p.Name+"."+name) {
				continue
			}
			s, ok := object.Type().Underlying().(*types.Struct)
			if !ok {
				continue
			}
			if !slices.ContainsFunc(slices.Collect(s.Fields()), func(f *types.Var) bool { return !f.Exported() }) {
				t.Errorf("%s.%s allows literals without field names; start it with a field named _", p.Name, name)
			}
			if (strings.HasSuffix(name, "Config") || strings.HasSuffix(name, "Options")) && types.Comparable(s) {
				t.Errorf("%s.%s is comparable, so it could never gain a slice or a function; start it with _ [0]func()", p.Name, name)
			}
		}
	}
}

func TestHandlesStateTheirConcurrency(t *testing.T) {
	for _, p := range publicPackages(t) {
		for _, file := range p.Syntax {
			for _, decl := range file.Decls {
				general, ok := decl.(*ast.GenDecl)
				if !ok || len(general.Specs) != 1 {
					continue
				}
				spec, ok := general.Specs[0].(*ast.TypeSpec)
				if !ok || !spec.Name.IsExported() {
					continue
				}
				closer, _, _ := types.LookupFieldOrMethod(p.Types.Scope().Lookup(spec.Name.Name).Type(), true, nil, "Close")
				if closer != nil && !strings.Contains(strings.Join(strings.Fields(general.Doc.Text()), " "), "concurrent") {
					t.Errorf("%s.%s does not say whether it is safe for concurrent use", p.Name, spec.Name)
				}
			}
		}
	}
}
