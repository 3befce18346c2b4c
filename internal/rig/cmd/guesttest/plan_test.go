//go:build linux

package main

import (
	"fmt"
	"strings"
	"testing"
)

func TestLastSuiteDecides(t *testing.T) {
	known := []target{{path: "./a"}, {path: "./a/b"}, {path: "./ab"}, {path: "./c"}}
	tasks, err := row{suites: []suite{all(everything), except("./a/...", "Slow"), only("./a", "X", "Y/z"), none("./c")}}.tasks(known)
	var got []string
	for _, task := range tasks {
		got = append(got, fmt.Sprintf("%s +%s -%s", task.path, pattern(task.only), pattern(task.except)))
	}
	if want := "./ab + -, ./a/b + -^TestSlow, ./a +^TestX|^TestY/z -"; err != nil || strings.Join(got, ", ") != want {
		t.Errorf("got %q, %v, want %q", got, err, want)
	}
	if _, err := (row{suites: []suite{all("./gone")}}).tasks(known); err == nil {
		t.Error("a row may name a package that does not exist")
	}
}
