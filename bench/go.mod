module github.com/goverbs/goverbs/bench

go 1.26.0

require github.com/goverbs/goverbs v0.0.0

require (
	github.com/google/go-cmp v0.7.0 // indirect
	github.com/mdlayher/netlink v1.11.2 // indirect
	github.com/mdlayher/socket v0.6.0 // indirect
	golang.org/x/net v0.53.0 // indirect
	golang.org/x/sync v0.20.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
)

replace github.com/goverbs/goverbs => ../
