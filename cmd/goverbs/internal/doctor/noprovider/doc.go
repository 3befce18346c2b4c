// Package noprovider tests goverbs doctor in a binary that has no provider for the device.
package noprovider
