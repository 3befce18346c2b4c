// Package layout holds every package of the repository to the direction of imports.
package layout
