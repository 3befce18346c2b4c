package release

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func pages(t *testing.T) []string {
	t.Helper()
	top, err := filepath.Glob(root + "/*.md")
	check(t, err)
	docs, err := filepath.Glob(root + "/docs/*.md")
	check(t, err)
	return append(top, docs...)
}

// A snippet is a block of Go in the manual.
type snippet struct {
	page, code string
	line       int
}

var goBlock = regexp.MustCompile("(?ms)^```go\n(.*?)^```")

func snippets(t *testing.T, page string) (found []snippet) {
	text := readFile(t, page)
	for _, at := range goBlock.FindAllStringSubmatchIndex(text, -1) {
		found = append(found, snippet{filepath.Base(page), text[at[2]:at[3]], 1 + strings.Count(text[:at[2]], "\n")})
	}
	return found
}

func (s snippet) isProgram() bool { return strings.HasPrefix(s.code, "package ") }

// given is what a fragment may use without declaring it.
const given = `
var (
	ctx    context.Context
	err    error
	t      *testing.T
	p      []byte
	dev    *uverbs.Device
	pd     *uverbs.PD
	cq     *uverbs.CQ
	qp     *uverbs.QP
	mr     *uverbs.MR
	s      uverbs.Slice
	peer   uverbs.Endpoint
	theirs uverbs.Remote

	listener     net.Listener
	conn         net.Conn
	handler      http.Handler
	certificates []tls.Certificate
)
`

// known are the packages that a fragment may use without importing them.
var known = []string{
	"archive/zip", "bytes", "context", "crypto/tls", "errors", "fmt", "io", "log", "net", "net/http", "net/netip",
	"os", "runtime", "syscall", "testing", "testing/synctest", "time",
	modulePath + "/cm", modulePath + "/dispatch", modulePath + "/netlink", modulePath + "/pool",
	modulePath + "/rdmanet", modulePath + "/uverbs", modulePath + "/uverbs/uverbstest",
	modulePath + "/internal/sim/connectx/remote",
}

// file returns a snippet as a whole file, whose errors point into the page.
func (s snippet) file(t *testing.T) string {
	body := fmt.Sprintf("//line %s:%d\n%s", s.page, s.line, s.code)
	if s.isProgram() {
		return body
	}
	if !strings.HasPrefix(s.code, "func ") {
		body = "func _() error {\n" + body + s.useVariables(t) + "return nil\n}\n"
	}
	parsed, err := parser.ParseFile(token.NewFileSet(), s.page, "package snippet\n"+given+body, 0)
	check(t, err)
	used := map[string]bool{}
	for node := range ast.Preorder(parsed) {
		if selector, ok := node.(*ast.SelectorExpr); ok {
			if name, ok := selector.X.(*ast.Ident); ok {
				used[name.Name] = true
			}
		}
	}
	header := "package snippet\n"
	for _, importPath := range known {
		if used[path.Base(importPath)] {
			header += fmt.Sprintf("import %q\n", importPath)
		}
	}
	return header + given + body
}

// useVariables keeps the compiler from refusing results that a fragment only names.
func (s snippet) useVariables(t *testing.T) (uses string) {
	parsed, err := parser.ParseFile(token.NewFileSet(), s.page, fmt.Sprintf("package p; func _() {\n//line %s:%d\n%s}", s.page, s.line, s.code), 0)
	check(t, err)
	for _, statement := range parsed.Decls[0].(*ast.FuncDecl).Body.List {
		if assignment, ok := statement.(*ast.AssignStmt); ok && assignment.Tok == token.DEFINE {
			for _, left := range assignment.Lhs {
				if name := left.(*ast.Ident).Name; name != "_" {
					uses += "_ = " + name + "\n"
				}
			}
		}
	}
	return uses
}

// The snippets depend on the checkout as the README tells users to. Their module's
// name lets those for maintainers import internal packages.
func TestSnippetsCompile(t *testing.T) {
	dir := t.TempDir()
	count := 0
	for _, page := range pages(t) {
		for _, s := range snippets(t, page) {
			writeFile(t, filepath.Join(dir, fmt.Sprintf("%s-%d", strings.TrimSuffix(s.page, ".md"), s.line), "snippet.go"), s.file(t))
			count++
		}
	}
	if count == 0 {
		t.Fatal("no snippet was found")
	}
	checkout, err := filepath.Abs(root)
	check(t, err)
	env := offline(t)
	run(t, dir, env, "go", "mod", "init", modulePath+"/snippets")
	run(t, dir, env, "go", "mod", "edit", "-replace", modulePath+"="+checkout)
	run(t, dir, env, "go", "mod", "tidy")
	run(t, dir, env, "go", "build", "./...")
}

var (
	link    = regexp.MustCompile(`\]\(([^):]*?)(?:#([^)]*))?\)`)
	heading = regexp.MustCompile(`(?m)^#+ (.*)`)
	inCode  = regexp.MustCompile("(?s)```.*?```")
	notSlug = regexp.MustCompile(`[^\w -]`)
)

func TestLinksResolve(t *testing.T) {
	unlisted := map[string]bool{}
	for _, page := range pages(t) {
		unlisted[filepath.Clean(page)] = filepath.Base(page) != "README.md"
	}
	for _, page := range pages(t) {
		for _, match := range link.FindAllStringSubmatch(inCode.ReplaceAllString(readFile(t, page), ""), -1) {
			target := page
			if match[1] != "" {
				target = filepath.Join(filepath.Dir(page), match[1])
			}
			if filepath.Base(page) == "README.md" {
				delete(unlisted, target)
			}
			if _, err := os.Stat(target); err != nil {
				t.Errorf("%s: %v", page, err)
			} else if match[2] != "" && !slices.Contains(anchors(readFile(t, target)), match[2]) {
				t.Errorf("%s: %s has no heading %s", page, target, match[2])
			}
		}
	}
	for _, page := range slices.Sorted(maps.Keys(unlisted)) {
		if unlisted[page] {
			t.Errorf("the README does not link to %s", page)
		}
	}
}

func anchors(text string) (slugs []string) {
	for _, match := range heading.FindAllStringSubmatch(text, -1) {
		slugs = append(slugs, strings.ReplaceAll(notSlug.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-"))
	}
	return slugs
}
