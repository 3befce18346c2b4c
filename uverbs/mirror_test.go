package uverbs

import (
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/goverbs/goverbs/internal/driver"
)

func TestMirrorsHaveTheSameLayout(t *testing.T) {
	sameLayout(t, "SendWR", reflect.TypeFor[SendWR](), reflect.TypeFor[driver.SendWR]())
	sameLayout(t, "RecvWR", reflect.TypeFor[RecvWR](), reflect.TypeFor[driver.RecvWR]())
	sameLayout(t, "Completion", reflect.TypeFor[Completion](), reflect.TypeFor[driver.Completion]())
}

func sameLayout(t *testing.T, path string, ours, theirs reflect.Type) {
	if ours.Kind() != theirs.Kind() || ours.Size() != theirs.Size() {
		t.Errorf("%s is %v here and %v for providers", path, ours, theirs)
		return
	}
	switch ours.Kind() {
	case reflect.Pointer:
		if first := ours.Elem().Field(0).Type; first != theirs.Elem() {
			t.Errorf("%s points at a %v, which providers take for a %v", path, first, theirs.Elem())
		}
	case reflect.Slice:
		sameLayout(t, path+"[]", ours.Elem(), theirs.Elem())
	case reflect.Struct:
		fields := slices.DeleteFunc(slices.Collect(ours.Fields()), func(f reflect.StructField) bool { return f.Type.Size() == 0 })
		if len(fields) != theirs.NumField() {
			t.Fatalf("%s has %d fields here and %d for providers", path, len(fields), theirs.NumField())
		}
		renamed := map[string]string{"length": "Len", "mr": "Region"}
		for i, a := range fields {
			b := theirs.Field(i)
			if a.Offset != b.Offset || !strings.EqualFold(a.Name, b.Name) && renamed[a.Name] != b.Name {
				t.Errorf("%s has %s at %d here, and %s at %d for providers", path, a.Name, a.Offset, b.Name, b.Offset)
			}
			sameLayout(t, path+"."+a.Name, a.Type, b.Type)
		}
	default:
	}
}
