package devices

import (
	"cmp"
	"fmt"
	"io"
	"reflect"
	"strconv"
	"strings"

	"github.com/goverbs/goverbs/cmd/goverbs/internal/cli"
	"github.com/goverbs/goverbs/cmd/goverbs/internal/listing"
)

func printAll(console cli.Console, devices []device, verbose bool) error {
	if len(devices) == 0 {
		fmt.Fprintln(console.Err, "There is no RDMA device. 'goverbs doctor' says why.")
		return nil
	}
	w := console.Out
	if verbose {
		for _, d := range devices {
			if err := printDetails(w, d); err != nil {
				return err
			}
		}
	} else if err := printOverview(console, devices); err != nil {
		return err
	}
	return printGIDs(w, devices)
}

func printOverview(console cli.Console, devices []device) error {
	deviceRows := [][]string{{"DEVICE", "DRIVER", "FIRMWARE", "NODE GUID", "PCI", "NUMA", "NODE"}}
	portRows := [][]string{nil, {"PORT", "STATE", "LINK", "NETDEV", "LID", "LAYER", "RATE", "MTU"}}
	for _, d := range devices {
		deviceRows = append(deviceRows, []string{d.Name, d.Driver, d.Firmware, d.NodeGUID, d.PCIAddress, listing.Optional(d.NUMANode), d.Path})
		if d.Error != "" {
			fmt.Fprintln(console.Err, "goverbs devices:", cli.Text(d.Error))
		}
		for _, p := range d.Ports {
			var layer, rate, mtu string
			if p.PortAttr != nil {
				layer, rate, mtu = p.LinkLayer, p.rate(), fmt.Sprint(p.MTU)
			}
			portRows = append(portRows, []string{portName(d, p), p.State, p.PhysicalState, p.Netdev, listing.Optional(p.LID), layer, rate, mtu})
		}
	}
	return listing.Table(console.Out, "", append(append(deviceRows, portRows...), nil))
}

func portName(d device, p port) string { return fmt.Sprintf("%s/%d", d.Name, p.Number) }

func printGIDs(w io.Writer, devices []device) error {
	rows := [][]string{{"PORT", "INDEX", "GID", "TYPE", "NETDEV", "DEFAULT"}}
	for _, d := range devices {
		for _, p := range d.Ports {
			for _, g := range cmp.Or(p.PortAttr, &PortAttr{}).GIDs {
				var mark string
				if g.Default {
					mark = "yes"
				}
				rows = append(rows, []string{portName(d, p), strconv.Itoa(g.Index), g.GID.String(), g.Type, g.Netdev, mark})
			}
		}
	}
	return listing.Table(w, "", rows)
}

func printDetails(w io.Writer, d device) error {
	fmt.Fprintln(w, cli.Text(d.Name))
	if err := listing.Table(w, "  ", append(tagged(d), nil)); err != nil {
		return err
	}
	for _, p := range d.Ports {
		fmt.Fprintln(w, cli.Text(portName(d, p)))
		if err := listing.Table(w, "  ", append(tagged(p), nil)); err != nil {
			return err
		}
	}
	return nil
}

// tagged returns the keys and values that JSON has for a record, but for the
// records inside it. A field's format tag, if it has one, is for [fmt.Sprintf].
func tagged[T device | port](record T) (rows [][]string) {
	for _, field := range reflect.VisibleFields(reflect.TypeFor[T]()) {
		key, option, _ := strings.Cut(field.Tag.Get("json"), ",")
		value, err := reflect.ValueOf(record).FieldByIndexErr(field.Index)
		if err != nil || field.Anonymous || option == "omitempty" && value.IsZero() {
			continue
		}
		switch value := reflect.Indirect(value).Interface().(type) {
		case []port, []gid:
		case []string:
			rows = append(rows, []string{key, strings.Join(value, " ")})
		default:
			rows = append(rows, []string{key, fmt.Sprintf(cmp.Or(field.Tag.Get("format"), "%v"), value)})
		}
	}
	return rows
}
