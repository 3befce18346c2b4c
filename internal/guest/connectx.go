//go:build linux

package guest

// connectxDevices are the profiles backed by the ConnectX model.
var connectxDevices = []Device{}
