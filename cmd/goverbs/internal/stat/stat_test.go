package stat

import (
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/fields"
	"github.com/goverbs/goverbs/netlink"
)

func TestRates(t *testing.T) {
	at := func(seconds int64, port int, counters ...netlink.Counter) group {
		return group{groupID{port: port}, fields.Row{fields.Of("port", port)}, counters, time.Unix(seconds, 0)}
	}
	count := func(name string, value uint64) netlink.Counter { return netlink.Counter{Name: name, Value: value} }
	before := []group{at(10, 2, count("grows", 0)), at(10, 1, count("still", 7), count("grows", 100), count("reset", 50))}
	now := []group{at(14, 1, count("grows", 110), count("still", 7), count("reset", 3), count("new\x1b", 1))}

	var out strings.Builder
	if err := (&options{interval: time.Second}).print(&out, before, now); err != nil {
		t.Fatal(err)
	}
	want := `PORT  COUNTER  VALUE  PER SECOND
1     grows    110    2.5
1     still    7      0.0
1     reset    3      -
1     new\x1b  1      -
`
	if diff := cmp.Diff(want, out.String()); diff != "" {
		t.Error(diff)
	}
}
