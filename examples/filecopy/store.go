package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"
)

const maxName = 255

// checkName admits only names that are safe to create and to print. Hidden ones
// are refused too, since programs run what they find in those.
func checkName(name string) error {
	unsafe := func(r rune) bool { return r == '/' || !strconv.IsPrint(r) }
	switch {
	case name == "" || len(name) > maxName:
		return fmt.Errorf("a file name has 1 to %d bytes, not %d", maxName, len(name))
	case name[0] == '.' || !utf8.ValidString(name) || strings.ContainsFunc(name, unsafe):
		return fmt.Errorf("a file name must be printable, with no slash and no leading dot: %q", name)
	}
	return nil
}

// store creates a file with what fill writes. The name appears only once all of
// that is on disk, and never replaces another file.
func store(dir *os.Root, name string, fill func(io.Writer) error) error {
	if err := checkName(name); err != nil {
		return err
	}
	if _, err := dir.Lstat(name); err == nil {
		return fmt.Errorf("%w: %s", fs.ErrExist, name)
	}
	partial := ".partial-" + rand.Text()
	file, err := dir.Create(partial)
	if err != nil {
		return err
	}
	defer dir.RemoveAll(partial)
	defer file.Close()
	if err := fill(file); err != nil {
		return err
	}
	if err := errors.Join(file.Sync(), file.Close()); err != nil {
		return err
	}
	// Unlike a rename, this fails if another sender has taken the name meanwhile.
	return dir.Link(partial, name)
}
