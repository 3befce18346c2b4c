#!/bin/sh
# Regenerates zabi.go from the UAPI headers of Linux 6.12. Set LINUX_SOURCE to a
# kernel tree to use that; otherwise Debian's header package is cached and used.
set -eu
if [ -z "${LINUX_SOURCE:-}" ]; then
	cache=${XDG_CACHE_HOME:-$HOME/.cache}/goverbs/headers
	package=$(apt-cache pkgnames linux-headers-6.12. | grep -- '-common$' | sort -V | tail -n 1)
	if [ -z "$package" ]; then
		echo "apt knows no linux-headers-6.12.*-common: run apt-get update, or set LINUX_SOURCE" >&2
		exit 1
	fi
	if [ ! -d "$cache/$package" ]; then
		mkdir -p "$cache"
		work=$(mktemp -d "$cache/download.XXXXXX")
		trap 'rm -rf "$work"' EXIT
		(cd "$work" && apt-get download -qq "$package" && dpkg -x ./*.deb root)
		mv "$work/root/usr/src/$package" "$cache/$package"
	fi
	LINUX_SOURCE=$cache/$package
fi
go run ./gen -uapi "$LINUX_SOURCE/include/uapi" -o zabi.go
