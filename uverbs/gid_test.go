package uverbs

import (
	"errors"
	"strings"
	"testing"
)

func gid(t *testing.T, text string) GID {
	t.Helper()
	g, err := ParseGID(text)
	if err != nil {
		t.Fatal(err)
	}
	return g
}

func TestParseGID(t *testing.T) {
	for want, spellings := range map[GID][]string{
		{10: 0xff, 0xff, 192, 0, 2, 1}: {
			"192.0.2.1", " 192.0.2.1\n", "::ffff:192.0.2.1", "::FFFF:c000:201", "0000:0000:0000:0000:0000:ffff:c000:0201",
			"00000000000000000000ffffc0000201", "0x00000000000000000000FFFFC0000201", "00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:01",
		},
		{0xfe, 0x80, 15: 1}: {"fe80::1", "[fe80::1]", "fe80::1%eth0", "[FE80::1%2]"},
	} {
		for _, text := range spellings {
			if got := gid(t, text); got != want {
				t.Errorf("ParseGID(%q) = %v, want %v", text, got, want)
			}
		}
	}
	for _, text := range []string{"", "[]", "host", "192.0.2", "fe80:::1", "00ff", "\x1b[2J", strings.Repeat("0", 34)} {
		if got, err := ParseGID(text); err == nil || strings.Contains(err.Error(), "\x1b") {
			t.Errorf("ParseGID(%q) = %v, %q", text, got, err)
		}
	}
}

func FuzzParseGID(f *testing.F) {
	f.Add("[fe80::1%eth0]")
	f.Add("0x00000000000000000000ffffc0000201")
	f.Fuzz(func(t *testing.T, text string) {
		if parsed, err := ParseGID(text); err == nil && gid(t, parsed.String()) != parsed {
			t.Fatalf("%v does not parse back", parsed)
		}
	})
}

func TestChooseGID(t *testing.T) {
	// Each address stands as v1 and then as v2, and indexes 2 and 3 are a hole.
	var table []GIDEntry
	for i, text := range []string{"fe80::1", "", "2001:db8::1", "192.0.2.1", "198.51.100.1"} {
		if text != "" {
			table = append(table, GIDEntry{GID: gid(t, text), Type: GIDTypeRoCEv1, Interface: i, Index: 2 * i}, GIDEntry{GID: gid(t, text), Type: GIDTypeRoCEv2, Interface: i, Index: 2*i + 1})
		}
	}
	const none = -1
	for name, c := range map[string]struct {
		table []GIDEntry
		want  GIDEntry
		peer  string
		index int
	}{
		"no peer prefers IPv4":      {table: table, peer: "::", index: 7},
		"no peer and no IPv4":       {table: table[:4], peer: "::", index: 5},
		"only link-local":           {table: table[:2], peer: "::", index: 1},
		"the peer's family":         {table: table, peer: "2001:db8:1::2", index: 5},
		"the peer's scope":          {table: table, peer: "fe80::2", index: 1},
		"the peer's subnet":         {table: table, peer: "198.51.100.9", index: 9},
		"v1 on request":             {table: table, want: GIDEntry{Type: GIDTypeRoCEv1}, peer: "192.0.2.9", index: 6},
		"a stale index is ignored":  {table: table, want: GIDEntry{GID: gid(t, "198.51.100.1"), Index: 1}, peer: "192.0.2.9", index: 9},
		"by interface":              {table: table, want: GIDEntry{Interface: 2}, peer: "::", index: 5},
		"no address of that family": {table: table[:4], peer: "192.0.2.9", index: none},
		"an address that is gone":   {table: table, want: GIDEntry{GID: gid(t, "192.0.2.77")}, peer: "::", index: none},
		"an index past a byte":      {table: []GIDEntry{{GID: gid(t, "fe80::1"), Type: GIDTypeRoCEv2, Interface: 1, Index: 256}}, peer: "::", index: none},
		"an empty table":            {peer: "::", index: none},
	} {
		got, err := chooseGID(c.table, c.want, gid(t, c.peer), func(GIDEntry) (standing, error) { return live, nil })
		switch {
		case c.index != none && (err != nil || got.Index != c.index):
			t.Errorf("%s: chose %v, %v; want index %d", name, got, err, c.index)
		case c.index == none && (!errors.Is(err, ErrNoGID) || c.table != nil && !strings.Contains(err.Error(), "fe80::1")):
			t.Errorf("%s: chose %v, %v; want ErrNoGID with the table", name, got, err)
		}
	}
}
