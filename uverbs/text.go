package uverbs

import (
	"fmt"
	"strconv"
	"strings"
)

// printable quotes text from the kernel if it could disturb a terminal.
func printable(text string) string {
	if quoted := strconv.Quote(text); quoted[1:len(quoted)-1] != text {
		return quoted
	}
	return text
}

// enumerate joins names as a sentence would.
func enumerate(names []string, conjunction string) string {
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " " + conjunction + " " + names[last]
	}
	return strings.Join(names, "")
}

// nameOf returns names[value], or kind and the number if there is none.
func nameOf[T ~uint8 | ~uint32](names []string, kind string, value T) string {
	if uint64(value) < uint64(len(names)) && names[value] != "" {
		return names[value]
	}
	return fmt.Sprintf("%s(%d)", kind, uint64(value))
}

type flags interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64
}

// flagName is the name of one flag.
type flagName[T flags] struct {
	flag T
	name string
}

// flagNames joins the names of the flags set in value.
func flagNames[T flags](names []flagName[T], value T) string {
	var set []string
	for _, n := range names {
		if value&n.flag != 0 {
			set = append(set, n.name)
			value &^= n.flag
		}
	}
	if value != 0 || set == nil {
		set = append(set, fmt.Sprintf("%#x", uint64(value)))
	}
	return strings.Join(set, "|")
}
