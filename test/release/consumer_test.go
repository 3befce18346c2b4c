package release

import (
	"bytes"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/mod/modfile"
	"golang.org/x/mod/module"
	"golang.org/x/mod/zip"
)

const version = "v0.0.1"

// offline returns the environment of a user with an empty module cache, who can
// reach only the given proxies and, as one more, this machine's cache.
func offline(t *testing.T, proxies ...string) []string {
	t.Helper()
	// Tidying a user's module also reads the imports of its dependencies' tests.
	run(t, root, nil, "go", "mod", "tidy", "-diff")
	cache := strings.TrimSpace(run(t, root, nil, "go", "env", "GOMODCACHE"))
	return []string{
		"GOPROXY=" + strings.Join(append(proxies, "file://"+filepath.Join(cache, "cache", "download")), ","),
		"GOMODCACHE=" + t.TempDir(), "GOFLAGS=-modcacherw -trimpath", "GOSUMDB=off", "GOPRIVATE=", "GONOPROXY=",
		"GOTOOLCHAIN=local", "GOWORK=off", "CGO_ENABLED=0",
		"GIT_ALLOW_PROTOCOL=file", "GIT_CONFIG_GLOBAL=" + os.DevNull, "GIT_CONFIG_NOSYSTEM=1",
	}
}

// publish copies the checkout's files, as they are now, into a new repository.
func publish(t *testing.T) string {
	t.Helper()
	repository := t.TempDir()
	files := run(t, root, nil, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard")
	for name := range strings.SplitSeq(strings.TrimSuffix(files, "\x00"), "\x00") {
		if data, err := os.ReadFile(filepath.Join(root, name)); !os.IsNotExist(err) {
			check(t, err)
			writeFile(t, filepath.Join(repository, name), string(data))
		}
	}
	env := []string{"GIT_CONFIG_GLOBAL=" + os.DevNull}
	for _, args := range [][]string{
		{"init", "-q"}, {"add", "."},
		{"-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-q", "-m", "Publish"}, {"tag", version},
	} {
		run(t, repository, env, "git", args...)
	}
	return repository
}

func TestFromGit(t *testing.T) {
	useRelease(t, append(offline(t), "GONOPROXY="+modulePath, "GIT_CONFIG_COUNT=1",
		"GIT_CONFIG_KEY_0=url.file://"+publish(t)+".insteadOf", "GIT_CONFIG_VALUE_0=https://"+modulePath))
}

func TestFromZip(t *testing.T) {
	repository, proxy := publish(t), t.TempDir()
	var archive bytes.Buffer
	check(t, zip.CreateFromVCS(&archive, module.Version{Path: modulePath, Version: version}, repository, version, ""))
	for name, text := range map[string]string{
		"list": version + "\n", version + ".info": fmt.Sprintf(`{"Version":%q}`, version),
		version + ".mod": readFile(t, root+"/go.mod"), version + ".zip": archive.String(),
	} {
		writeFile(t, filepath.Join(proxy, modulePath, "@v", name), text)
	}
	useRelease(t, offline(t, "file://"+proxy))
}

// useRelease runs the README's program and the manual's tests in a new module, and installs the tool.
func useRelease(t *testing.T, env []string) {
	dir := t.TempDir()
	readme := snippets(t, root+"/README.md")
	i := slices.IndexFunc(readme, snippet.isProgram)
	if i < 0 {
		t.Fatal("the README has no program")
	}
	writeFile(t, filepath.Join(dir, "main.go"), readme[i].code)
	for _, s := range snippets(t, root+"/docs/simulation.md") {
		writeFile(t, filepath.Join(dir, "tests", fmt.Sprint(s.line), "manual_test.go"), s.file(t))
	}
	run(t, dir, env, "go", "mod", "init", "example.com/user")
	run(t, dir, env, "go", "get", modulePath+"@"+version)
	run(t, dir, env, "go", "mod", "tidy")
	run(t, dir, env, "go", "build")
	if got, want := run(t, dir, nil, "./user"), "hello, RDMA\n"; got != want {
		t.Errorf("the README's program printed %q, want %q", got, want)
	}
	if out := run(t, dir, env, "go", "test", "-v", "-vet=off", "./tests/..."); !strings.Contains(out, "--- PASS: TestHTTP") {
		t.Errorf("the manual's test of HTTP did not run:\n%s", out)
	}

	run(t, dir, append(env, "GOBIN="+dir), "go", "install", modulePath+"/cmd/goverbs@"+version)
	if help := run(t, dir, nil, "./goverbs", "--help"); !strings.Contains(help, "selftest") {
		t.Errorf("the installed tool printed %q", help)
	}
	for _, name := range []string{"user", "goverbs"} {
		binary, err := elf.Open(filepath.Join(dir, name))
		check(t, err)
		defer binary.Close()
		if binary.Section(".interp") != nil {
			t.Errorf("%s is not static", name)
		}
	}
}

func TestModuleStandsAlone(t *testing.T) {
	file, err := modfile.Parse("go.mod", []byte(readFile(t, root+"/go.mod")), nil)
	check(t, err)
	if len(file.Replace) > 0 {
		t.Error("go install refuses a module with a replace directive")
	}
	for _, required := range file.Require {
		allowed := []string{"github.com/mdlayher/netlink", "golang.org/x/sys", "github.com/google/go-cmp"}
		if !required.Indirect && !slices.Contains(allowed, required.Mod.Path) {
			t.Errorf("every importer would inherit %s; use it from a nested module", required.Mod.Path)
		}
	}
}
