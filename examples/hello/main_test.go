package main

import (
	"testing"

	"github.com/goverbs/goverbs/internal/testenv"
)

func TestHello(t *testing.T) {
	if err := run(testenv.Device(t)); err != nil {
		t.Fatal(err)
	}
}
