// Package efa is a software AWS Elastic Fabric Adapter, which Linux's unmodified efa
// driver drives in a QEMU guest. See docs/efa-model.md.
package efa

// Profile is the name by which a guest asks for the adapter.
const Profile = "efa"
