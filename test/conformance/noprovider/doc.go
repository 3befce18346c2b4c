// Package noprovider is the part of the conformance suite that must be built
// without any provider. It has only a test.
package noprovider
