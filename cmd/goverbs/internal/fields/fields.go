// Package fields lists what RDMA netlink reports, under iproute2's key names.
package fields

import (
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
	"github.com/goverbs/goverbs/netlink"
)

// Field is a key of a JSON object, and a column of a table.
type Field struct {
	key   string
	value any // nil if absent
}

// Of returns a field. A value with a String method is shown as that string.
func Of[T any](key string, value T) Field {
	if s, ok := any(value).(fmt.Stringer); ok {
		return Field{key, s.String()}
	}
	return Field{key, value}
}

// If returns a field that is absent unless present.
func If[T any](present bool, key string, value T) Field {
	if !present {
		return Field{key: key}
	}
	return Of(key, value)
}

// Maybe returns a field that the kernel may have left out.
func Maybe[T any](key string, value netlink.Optional[T]) Field {
	return If(value.Valid, key, value.Value)
}

// Row is the fields of one item, in order.
type Row []Field

// MarshalJSON leaves out the absent fields.
func (r Row) MarshalJSON() ([]byte, error) {
	var members []string
	for _, field := range r {
		if field.value == nil {
			continue
		}
		member, err := json.Marshal(map[string]any{field.key: field.value})
		if err != nil {
			return nil, err
		}
		members = append(members, string(member[len("{"):len(member)-len("}")]))
	}
	return []byte("{" + strings.Join(members, ",") + "}"), nil
}

// Device returns the fields with which every row begins.
func Device(device netlink.Device) Row {
	return Row{Of("ifindex", device.Index), Of("ifname", device.Name)}
}

// Owners describes owners, looking each up once.
type Owners map[netlink.Owner]Row

// Row returns the creating thread, its process, and the name of that or of the module.
func (o Owners) Row(owner netlink.Owner) Row {
	if _, known := o[owner]; !known {
		process, name, err := owner.Process()
		if err != nil {
			name = owner.Kernel
		}
		o[owner] = Row{Maybe("pid", owner.TID), If(err == nil, "tgid", process), If(name != "", "comm", name)}
	}
	return o[owner]
}

// Print prints rows. A table has a column for each key that some row has a value for.
func Print(w io.Writer, format listing.Format, rows []Row) error {
	if format.JSON {
		return listing.JSON(w, rows)
	}
	var keys []string
	filled := map[string]bool{}
	for _, row := range rows {
		for _, field := range row {
			if !slices.Contains(keys, field.key) {
				keys = append(keys, field.key)
			}
			filled[field.key] = filled[field.key] || field.value != nil
		}
	}
	keys = slices.DeleteFunc(keys, func(key string) bool { return !filled[key] || key == "ifindex" })
	if len(keys) == 0 {
		return nil
	}
	table := [][]string{nil}
	for _, key := range keys {
		if key == "ifname" {
			key = "device"
		}
		table[0] = append(table[0], strings.ToUpper(key))
	}
	for _, row := range rows {
		cells := make([]string, len(keys))
		for _, field := range row {
			if i := slices.Index(keys, field.key); i >= 0 {
				cells[i] = field.cell()
			}
		}
		table = append(table, cells)
	}
	return listing.Table(w, "", table)
}

func (f Field) cell() string {
	switch value := f.value.(type) {
	case nil:
		return ""
	case []string:
		return strings.Join(value, ",")
	case []netlink.QPN:
		numbers := make([]string, len(value))
		for i, number := range value {
			numbers[i] = fmt.Sprint(number)
		}
		return strings.Join(numbers, ",")
	}
	return fmt.Sprint(f.value)
}
