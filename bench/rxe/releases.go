//go:build linux

package main

import (
	"context"
	"fmt"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
)

// A release is an installed rdma-core.
type release struct {
	// prefix is empty for the system's.
	number, prefix string
	// exports starts a script whose programs and libraries are the release's.
	exports string
}

// findReleases returns the system's rdma-core, and the one under prefix unless that is empty.
func findReleases(ctx context.Context, program, prefix string) ([]release, error) {
	_, number, err := loaded(ctx, program, "")
	if err != nil || prefix == "" {
		return []release{{number: number}}, err
	}
	system := release{number: number}
	if prefix, err = filepath.EvalSymlinks(prefix); err != nil {
		return nil, fmt.Errorf("-rdma-core: %w", err)
	}
	exports := fmt.Sprintf("export PATH=%[1]s/bin:$PATH LD_LIBRARY_PATH=%[1]s/lib\n", quote(prefix))
	library, number, err := loaded(ctx, program, exports)
	if err != nil {
		return nil, err
	}
	// The loader passes over a library that it cannot use, such as another architecture's.
	if !filepath.IsAbs(prefix) || !strings.HasPrefix(library, prefix+"/") {
		return nil, fmt.Errorf("-rdma-core must be an absolute prefix that has lib/libibverbs.so.1, but %s is loaded", library)
	}
	return []release{system, {number, prefix, exports}}, nil
}

var (
	lddLine = regexp.MustCompile(`libibverbs\.so\.1 => (/.*) \(`)
	// The file's name ends with the library's own two numbers, then rdma-core's.
	libraryName = regexp.MustCompile(`\.so\.\d+\.\d+\.(\d+\.\d+)$`)
)

// loaded returns the libibverbs that a program gets after exports, and its release.
func loaded(ctx context.Context, program, exports string) (library, number string, err error) {
	output, err := exec.CommandContext(ctx, "sh", "-c", exports+"ldd "+quote(program)).CombinedOutput()
	found := lddLine.FindStringSubmatch(string(output))
	if err != nil || found == nil {
		return "", "", fmt.Errorf("ldd finds no libibverbs for %s:\n%s", program, output)
	}
	if library, err = filepath.EvalSymlinks(found[1]); err != nil {
		return "", "", err
	}
	if found = libraryName.FindStringSubmatch(library); found == nil {
		return "", "", fmt.Errorf("the name of %s has no release in it", library)
	}
	return library, found[1], nil
}

func quote(word string) string { return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'" }
