package release

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/tools/go/packages"
)

const (
	modulePath = "github.com/goverbs/goverbs"
	root       = "../.."
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// run returns a command's output, and fails the test if the command fails.
func run(t *testing.T, dir string, env []string, name string, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), name, args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), env...)
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s %s: %v\n%s", name, strings.Join(args, " "), err, output)
	}
	return string(output)
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return string(data)
}

func writeFile(t *testing.T, path, text string) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, []byte(text), 0o644))
}

// loadModule fixes the platform, so that the recorded API is the same everywhere.
var loadModule = sync.OnceValues(func() ([]*packages.Package, error) {
	return packages.Load(&packages.Config{
		Dir: root, Env: append(os.Environ(), "GOOS=linux", "GOARCH=amd64", "CGO_ENABLED=0"),
		Mode: packages.NeedName | packages.NeedImports | packages.NeedTypes | packages.NeedSyntax,
	}, "./...")
})

func allPackages(t *testing.T) []*packages.Package {
	t.Helper()
	all, err := loadModule()
	check(t, err)
	if packages.PrintErrors(all) > 0 || len(all) == 0 {
		t.Fatal("the module does not compile")
	}
	return all
}

func publicPackages(t *testing.T) []*packages.Package {
	t.Helper()
	return slices.DeleteFunc(slices.Clone(allPackages(t)), func(p *packages.Package) bool {
		parts := strings.Split(relative(p.PkgPath), "/")
		return p.Name == "main" || parts[0] == "test" || slices.Contains(parts, "internal")
	})
}

func relative(importPath string) string { return strings.TrimPrefix(importPath, modulePath+"/") }
