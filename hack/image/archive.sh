#!/usr/bin/env bash
# Usage: hack/image/archive.sh ARCHIVE ROOT NAME CONFIG
# Writes the folder ROOT as an image of one layer, in the format of `docker save`. The same files give the same bytes.
# CONFIG is the JSON object of run-time settings: User, Env, Cmd, Labels.
set -euo pipefail
umask 022

die() { echo "archive.sh: $*" >&2 && exit 1; }
(($# == 4)) || die "usage: hack/image/archive.sh ARCHIVE ROOT NAME CONFIG"
archive=$1 root=$2 name=$3 config=$4
case $(uname -m) in
    x86_64) architecture=amd64 ;;
    aarch64) architecture=arm64 ;;
    *) die "images are for amd64 and arm64, and this machine is $(uname -m)" ;;
esac

pack() { tar --create --format=gnu --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=go+rX,ug-s "$@"; }
digest() { sha256sum <"$1" | cut -d' ' -f1; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
pack --file "$work/layer.tar" --directory "$root" .
cat >"$work/config.json" <<END
{"architecture":"$architecture","os":"linux","created":"1970-01-01T00:00:00Z","config":$config,
"rootfs":{"type":"layers","diff_ids":["sha256:$(digest "$work/layer.tar")"]}}
END
echo "[{\"Config\":\"config.json\",\"RepoTags\":[\"$name\"],\"Layers\":[\"layer.tar\"]}]" >"$work/manifest.json"
mkdir -p "$(dirname -- "$archive")"
pack --directory "$work" manifest.json config.json layer.tar >"$archive"
