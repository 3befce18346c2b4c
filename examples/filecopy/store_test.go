package main

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/rig/rdmatest"
)

func TestNames(t *testing.T) {
	dir := rdmatest.Must(os.OpenRoot(t.TempDir()))(t)
	defer dir.Close()
	empty := func(io.Writer) error { return nil }
	longest := strings.Repeat("n", maxName)
	for _, name := range []string{"", ".", "..", "../up", "/etc/passwd", "a/b", ".profile", "a\x00b", "a\nb", "\x1b[2J", "\xff", "a\u202eb", longest + "n"} {
		if err := store(dir, name, empty); err == nil || !strings.HasPrefix(err.Error(), "a file name") {
			t.Errorf("%q: %v", name, err)
		}
	}
	for _, name := range []string{"a..b", "two words", "日本語", longest} {
		rdmatest.Check(t, store(dir, name, empty))
	}
}

func TestNameTakenMeanwhile(t *testing.T) {
	dir := rdmatest.Must(os.OpenRoot(t.TempDir()))(t)
	defer dir.Close()
	err := store(dir, "file", func(io.Writer) error { return dir.WriteFile("file", []byte("first"), 0o600) })
	if !errors.Is(err, fs.ErrExist) {
		t.Errorf("store: %v", err)
	}
	if got := rdmatest.Must(dir.ReadFile("file"))(t); string(got) != "first" {
		t.Errorf("the file has %q", got)
	}
}
