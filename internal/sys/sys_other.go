//go:build !linux

package sys

import (
	"errors"
	"math"
	"os"
)

// OpenDevice needs Linux.
func OpenDevice(string, uint64) (FD, error) { return -1, errors.ErrUnsupported }

// FindDevice returns the usual path, since there are no devices to find.
func FindDevice(usual string, _ uint64) string { return usual }

// Close needs Linux.
func Close(FD) error { return errors.ErrUnsupported }

// Ioctl needs Linux.
func Ioctl(FD, uint32, []byte) error { return errors.ErrUnsupported }

// Pollable needs Linux.
func Pollable(FD, string) (*os.File, error) { return nil, errors.ErrUnsupported }

// Map needs Linux.
func Map(FD, uint64, int, Protection) ([]byte, error) { return nil, errors.ErrUnsupported }

// MapAnonymous needs Linux.
func MapAnonymous(int, Backing) ([]byte, error) { return nil, errors.ErrUnsupported }

// Unmap does nothing, since nothing can be mapped.
func Unmap([]byte) {}

// QueryLockedMemory needs Linux.
func QueryLockedMemory() (LockedMemory, error) { return LockedMemory{}, errors.ErrUnsupported }

// PhysicalMemory knows of no limit.
func PhysicalMemory() uint64 { return math.MaxUint64 }
