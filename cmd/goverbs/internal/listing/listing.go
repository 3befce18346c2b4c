// Package listing prints lists, as aligned tables or as JSON. Whatever the
// strings in them hold, they cannot disturb a terminal or a table's columns.
package listing

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"unicode/utf16"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
)

// Absent stands in a table for an empty cell.
const Absent = "-"

// Format is the user's choice between a table and JSON.
type Format struct{ JSON bool }

// Declare adds the flags.
func (f *Format) Declare(flags *cli.Flags) {
	flags.Bool(&f.JSON, "j,json", "print an array of JSON objects")
	flags.Ignore("p,pretty", "JSON is always indented")
}

// Print prints items as JSON, or as a table with the cells of one item in each row.
func Print[T any](w io.Writer, format Format, items []T, headings []string, cells func(T) []string) error {
	if format.JSON {
		return JSON(w, items)
	}
	rows := [][]string{headings}
	for _, item := range items {
		rows = append(rows, cells(item))
	}
	return Table(w, "", rows)
}

// Table prints rows in aligned columns, each after indent. A row without cells is
// an empty line, after which columns are aligned anew.
func Table(w io.Writer, indent string, rows [][]string) error {
	const gap = 2
	table := tabwriter.NewWriter(w, 0, 0, gap, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = cmp.Or(cli.Text(cell), Absent)
		}
		if len(cells) > 0 {
			cells[0] = indent + cells[0]
		}
		if _, err := fmt.Fprintln(table, strings.Join(cells, "\t")); err != nil {
			return err
		}
	}
	return table.Flush()
}

// JSON prints items as an array. Strings keep their value, but their unprintable
// characters are escaped, those that JSON would let through too.
func JSON[T any](w io.Writer, items []T) error {
	if items == nil {
		items = []T{}
	}
	return encode(w, items, "  ")
}

// JSONLine prints one item of a stream on one line, escaped as by [JSON].
func JSONLine[T any](w io.Writer, item T) error { return encode(w, item, "") }

func encode[T any](w io.Writer, value T, indent string) error {
	var encoded, escaped strings.Builder
	encoder := json.NewEncoder(&encoded)
	encoder.SetIndent("", indent)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	for _, r := range encoded.String() {
		if r == '\n' || strconv.IsPrint(r) {
			escaped.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&escaped, `\u%04x`, unit)
		}
	}
	_, err := io.WriteString(w, escaped.String())
	return err
}

// Optional returns the cell for a value that may be absent.
func Optional[T any](value *T) string {
	if value == nil {
		return ""
	}
	return fmt.Sprint(*value)
}
