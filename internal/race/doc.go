// Package race tells the race detector about ordering that passes through a
// device, which it cannot see: a post happens before the completions it causes.
package race
