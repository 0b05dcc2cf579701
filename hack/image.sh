#!/usr/bin/env bash
# Usage: hack/image.sh ARCHIVE [BINARIES]
# Writes the Dockerfile's image to ARCHIVE without a Docker engine, for this machine's architecture.
# BINARIES is a folder with the two programs; without it they are built. IMAGE replaces the image's name.
set -euo pipefail

hack=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
die() { echo "image.sh: $*" >&2 && exit 1; }
(($# == 1 || $# == 2)) || die "usage: hack/image.sh ARCHIVE [BINARIES]"

version=$(sed -n '/^version = /{s/.*"\(.*\)"/\1/p;q}' "$hack/../Cargo.toml")
name=${IMAGE:-vpc-operator:$version}
part='[a-z0-9]+([._-]+[a-z0-9]+)*'
[[ $name =~ ^($part(:[0-9]+)?/)?($part/)*$part:[A-Za-z0-9_][A-Za-z0-9_.-]*$ ]] ||
    die "'$name' is no image name with a tag; write it like IMAGE=registry.example/team/vpc-operator:$version"

# Rewrites the lines of the Dockerfile's last stage that match, and joins them with commas.
settings() { sed -n "/^FROM scratch/,\${s/\\\$VERSION/$version/;$1p}" "$hack/../Dockerfile" | paste -sd,; }
user=$(settings 's/^USER \(.*\)/"\1"/')
variables=$(settings 's/^ENV \(.*\)/"\1"/')
labels=$(settings 's/^LABEL \([^=]*\)=/"\1":/')

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$hack/image/rootfs.sh" "$work" "${@:2}"
"$hack/image/archive.sh" "$1" "$work" "$name" "{\"User\":$user,\"Env\":[$variables],\"Labels\":{$labels}}"
echo "$name is in $1"
