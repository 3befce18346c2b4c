package fields

import (
	"cmp"
	"math"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
)

// DriverPrefix begins the keys of a driver's own fields.
const DriverPrefix = "drv_"

// textKeys are the keys whose values are not numbers.
var textKeys = []string{
	"type", "subtype", "qp-type", "state", "path-mig-state", "poll-ctx", "adaptive-moderation", "ps", "src-addr", "dst-addr", "comm",
}

// A filter passes the rows that have any of the wanted values under a name.
type filter struct {
	name   string
	wanted []string
}

func newFilter(name, list string) (filter, error) {
	f := filter{name, strings.Split(list, ",")}
	numeric := !slices.Contains(textKeys, name) && !strings.HasPrefix(name, DriverPrefix)
	for _, value := range f.wanted {
		if _, _, ok := parseRange(value); numeric && !ok && value != listing.Absent {
			return f, cli.Usagef("the filter %s takes numbers and ranges, such as 1,17-20, not %q", name, list)
		}
	}
	return f, nil
}

// parseRange reads N, FIRST-LAST or FIRST-.
func parseRange(text string) (first, last uint64, ok bool) {
	from, to, dash := strings.Cut(text, "-")
	first, ok = parseNumber(from)
	switch {
	case !dash:
		return first, first, ok
	case to == "":
		return first, math.MaxUint64, ok
	}
	last, bounded := parseNumber(to)
	return first, last, ok && bounded && first <= last
}

// parseNumber reads decimal, or hexadecimal after 0x. As in rdma(8), 010 is ten.
func parseNumber(text string) (uint64, bool) {
	digits, hex := strings.CutPrefix(text, "0x")
	base := 10
	if hex {
		base = 16
	}
	n, err := strconv.ParseUint(digits, base, 64)
	return n, err == nil
}

func (f filter) passes(row Row) bool {
	for _, value := range row.values(f.name) {
		lo, hi, numeric := parseRange(value)
		for _, wanted := range f.wanted {
			first, last, ok := parseRange(wanted)
			if strings.EqualFold(value, wanted) || numeric && ok && first <= hi && lo <= last {
				return true
			}
		}
	}
	return false
}

func (r Row) field(key string) (Field, bool) {
	i := slices.IndexFunc(r, func(f Field) bool { return f.key == key })
	if i < 0 {
		return Field{}, false
	}
	return r[i], true
}

// filterNames returns the keys, and a name for the port of each address.
func (r Row) filterNames() (names []string) {
	for _, field := range r {
		names = append(names, field.key)
		if end, ok := strings.CutSuffix(field.key, "-addr"); ok {
			names = append(names, end+"-port")
		}
	}
	return names
}

// values returns what a filter of that name looks at.
func (r Row) values(name string) []string {
	field, _ := r.field(strings.Replace(name, "-port", "-addr", 1))
	cell := cmp.Or(field.cell(), listing.Absent)
	host, port, notAddress := net.SplitHostPort(cell)
	switch {
	case strings.HasSuffix(name, "-port") && notAddress == nil:
		return []string{port}
	case strings.HasSuffix(name, "-addr") && notAddress == nil:
		return []string{cell, host}
	case name == "pid" && field.value != nil:
		// The kernel names a thread, which in a Go program is seldom the process that a user knows.
		process, _ := r.field("tgid")
		return []string{cell, process.cell()}
	}
	return strings.Split(cell, ",")
}
