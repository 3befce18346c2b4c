package release

import (
	"go/ast"
	"go/token"
	"path"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

var (
	commandLine = regexp.MustCompile(`(?m)^  ([a-z]+)  `)
	flagLine    = regexp.MustCompile(`(?m)^  (?:(-\w), |    )(--[\w-]+)`)
)

// toolFlags lists what the tool's help offers.
func toolFlags(t *testing.T) (lines []string) {
	tool := filepath.Join(t.TempDir(), "goverbs")
	run(t, root, []string{"CGO_ENABLED=0"}, "go", "build", "-o", tool, "./cmd/goverbs")
	for _, command := range commandLine.FindAllStringSubmatch(run(t, root, nil, tool, "--help"), -1) {
		lines = append(lines, "command "+command[1])
		for _, names := range flagLine.FindAllStringSubmatch(run(t, root, nil, tool, command[1], "--help"), -1) {
			lines = append(lines, "flag "+command[1]+" "+names[2])
			if names[1] != "" {
				lines = append(lines, "flag "+command[1]+" "+names[1])
			}
		}
	}
	return lines
}

// jsonKeys lists the keys in the tool's source, so also those that only some devices cause.
func jsonKeys(t *testing.T) (lines []string) {
	for _, p := range allPackages(t) {
		if !strings.HasPrefix(relative(p.PkgPath), "cmd/goverbs/") {
			continue
		}
		for _, file := range p.Syntax {
			for node := range ast.Preorder(file) {
				if key := jsonKey(node); key != "" && key != "-" && !strings.Contains(key, " ") {
					lines = append(lines, "key "+path.Base(p.PkgPath)+" "+key)
				}
			}
		}
	}
	return lines
}

// jsonKey finds a struct's tag, or the key in a call that makes a field of a listing.
func jsonKey(node ast.Node) string {
	text := func(e ast.Expr) (unquoted string) {
		if literal, ok := e.(*ast.BasicLit); ok && literal != nil && literal.Kind == token.STRING {
			unquoted, _ = strconv.Unquote(literal.Value)
		}
		return unquoted
	}
	switch node := node.(type) {
	case *ast.Field:
		key, _, _ := strings.Cut(reflect.StructTag(text(node.Tag)).Get("json"), ",")
		return key
	case *ast.CallExpr:
		function := node.Fun
		if qualified, ok := function.(*ast.SelectorExpr); ok {
			function = qualified.Sel
		}
		if name, ok := function.(*ast.Ident); ok {
			if at, ok := map[string]int{"Of": 0, "Maybe": 0, "If": 1, "key": 0}[name.Name]; ok && at < len(node.Args) {
				return text(node.Args[at])
			}
		}
	}
	return ""
}

func TestToolStays(t *testing.T) {
	const file = apiDir + "/goverbs.txt"
	present := slices.Compact(slices.Sorted(slices.Values(append(toolFlags(t), jsonKeys(t)...))))
	recorded := strings.FieldsFunc(readFile(t, file), func(r rune) bool { return r == '\n' })
	for _, line := range recorded {
		if !slices.Contains(present, line) {
			t.Errorf("%s is gone, which would break its users", line)
		}
	}
	if *update && !t.Failed() {
		writeFile(t, file, strings.Join(present, "\n")+"\n")
		return
	}
	for _, line := range present {
		if !slices.Contains(recorded, line) {
			t.Errorf("%s is new; if it is to stay for good, run make api", line)
		}
	}
}
