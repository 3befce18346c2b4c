// Package release checks what a user of a release gets: an API that stays, a manual
// whose code compiles, and a module that builds outside this checkout. It is a
// module of its own, so that importers inherit none of its dependencies.
package release
