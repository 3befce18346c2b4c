package uverbs

import (
	"cmp"

	"github.com/goverbs/goverbs/internal/invalid"
)

// None asks for none of [QPConfig.RecvDepth] or [QPConfig.MaxInline], where zero means the
// default.
const None = -1

// size is one size of a queue, on its way from a configuration to the device and back.
type size struct {
	name             string
	value            *int
	byDefault, limit int
	// given is what the program asked for, which is zero for the default.
	given int
	// optional says that the program may ask for None.
	optional bool
}

// ask checks the sizes, and fills in the defaults.
func ask(sizes []size) error {
	for i := range sizes {
		s := &sizes[i]
		if s.optional && *s.value == None {
			*s.value = 0
			continue
		}
		if err := invalid.Range(s.name, *s.value, s.limit); err != nil {
			return err
		}
		s.given = *s.value
		*s.value = cmp.Or(s.given, min(s.byDefault, s.limit))
	}
	return nil
}

// accept lowers the defaults to what the device has granted, and refuses to lower
// any other. It raises none, so that a program meets the same limits on every device.
func accept(sizes []size, granted ...int) error {
	for i, s := range sizes {
		if err := invalid.Range(s.name, s.given, granted[i]); err != nil {
			return err
		}
		*s.value = min(*s.value, granted[i])
	}
	return nil
}
