package listing

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

type item struct {
	Name string `json:"name"`
	PID  *int   `json:"pid,omitempty"`
}

func printed(t *testing.T, format Format, items ...item) string {
	t.Helper()
	var out strings.Builder
	cells := func(i item) []string { return []string{i.Name, Optional(i.PID)} }
	if err := Print(&out, format, items, []string{"NAME", "PID"}, cells); err != nil {
		t.Fatal(err)
	}
	return out.String()
}

func TestTable(t *testing.T) {
	got := printed(t, Format{}, item{"rxe0", new(0)}, item{"a\tb\n\x1b[2J", nil}, item{"é\xff\u009b", new(12)})
	want := `NAME           PID
rxe0           0
a\tb\n\x1b[2J  -
é�\u009b       12
`
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestEmptyJSON(t *testing.T) {
	if got := printed(t, Format{JSON: true}); got != "[]\n" {
		t.Errorf("got %q", got)
	}
}

func TestJSONEscapesAndKeepsValues(t *testing.T) {
	want := []item{{"\x1b\x7f\u009b\u202e\U000e0001\n\"", new(0)}}
	text := printed(t, Format{JSON: true}, want...)
	if strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && (r < ' ' || r > '~') }) {
		t.Errorf("unprintable characters in %q", text)
	}
	var got []item
	if err := json.Unmarshal([]byte(text), &got); err != nil {
		t.Fatal(err)
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}
