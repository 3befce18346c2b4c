package ifc

import (
	"bytes"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/goverbs/goverbs/internal/sim/connectx/record"
)

func TestField(t *testing.T) {
	for _, test := range []struct {
		field Field
		value uint64
		want  []byte // after setting it in a structure of ones
	}{
		{Bits(0, 1), 0, []byte{0x7f, 0xff}},
		{Bits(4, 8), 0x12, []byte{0xf1, 0x2f}},
		{Bits(11, 3), 0b010, []byte{0xff, 0xeb}},
		{Octets(0, 8), 0x0102030405060708, []byte{1, 2, 3, 4, 5, 6, 7, 8}},
	} {
		b := bytes.Repeat([]byte{0xff}, len(test.want))
		test.field.Set(b, test.value)
		if !bytes.Equal(b, test.want) || test.field.Get(b) != test.value {
			t.Errorf("%v: got %x holding %#x, want %x", test.field, b, test.field.Get(b), test.want)
		}
	}
}

func TestDescribeMissesNothing(t *testing.T) {
	context := make([]byte, QP.Size)
	context[7], context[0x1f], context[0x18] = 9, 0x11, 0x80
	want := []record.Field{
		{Name: "pd", Value: 9, Class: record.Object},
		{Name: "primary_address_path.rlid", Value: 0x11},
		{Name: "primary_address_path.unnamed_at_0", Value: 1 << 31},
	}
	if diff := cmp.Diff(want, QP.Describe(context)); diff != "" {
		t.Error(diff)
	}
	for _, layout := range []*Layout{QP, CQ, MKey, WQ} {
		for bit := range 8 * layout.Size {
			b := make([]byte, layout.Size)
			Bits(bit, 1).Set(b, 1)
			if fields := layout.Describe(b); len(fields) != 1 {
				t.Errorf("bit %#x of a context of %d bytes is described as %v", bit, layout.Size, fields)
			}
		}
	}
}
