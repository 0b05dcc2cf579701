#!/usr/bin/env bash
# Usage: hack/tools.sh TOOL...
# Makes .tools/bin/TOOL exist, from the first source in tools.lock that works.
# VPC_TOOLS_DIR replaces .tools, and VPC_TOOLS_LOCK replaces tools.lock.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
dir=${VPC_TOOLS_DIR:-$root/.tools}
[[ $dir == /* ]] || dir=$PWD/$dir
lock=${VPC_TOOLS_LOCK:-$root/hack/tools.lock}

say() { echo "$*" >&2; }
die() { say "tools.sh: $*" && exit 1; }
known() { awk '/^[^#]/ && NF && !seen[$1]++ { printf " %s", $1 }' "$lock"; }
rows() { awk -v tool="$tool" '$1 == tool { $1 = $1; print }' "$lock"; }
row() { rows | sed -n "s/^$tool $1 //p"; }

fits() {
    local words
    read -ra words <<<"$(row path)"
    ((${#words[@]})) && [[ $(timeout 20 "$1" "${words[@]:1}" 2>/dev/null </dev/null) =~ ${words[0]} ]]
}

# The link's target names the pin. A tool borrowed from PATH can be upgraded behind our back, so it is asked again.
in_place() {
    [[ -x $link && $(readlink "$link") == "$target" ]] && { [[ ! -L $pkg/bin/$tool ]] || fits "$link"; }
}

from_path() {
    local found
    while read -r found; do
        [[ $found == /* ]] || found=$PWD/$found
        # Our own link may be on PATH, and linking to it would make a loop.
        if [[ ! ${found%/*} -ef $dir/bin ]] && fits "$found"; then
            say "$tool: using $found"
            mkdir -p "$pkg/bin" && ln -s "$found" "$pkg/bin/$tool"
            return
        fi
    done < <(type -ap "$tool")
    return 1
}

# One conda package may hold several tools. The link is relative, so the checkout can move.
from_sibling() {
    local spec record sibling
    spec=$(row conda)
    for record in "$dir"/pkgs/*/*/conda-meta/"${spec/=/-}"-*.json; do
        sibling=${record%/conda-meta/*}
        if [[ $spec ]] && fits "$sibling/bin/$tool"; then
            mkdir -p "$pkg/bin" && ln -s "../../../${sibling#"$dir/pkgs/"}/bin/$tool" "$pkg/bin/$tool"
            return
        fi
    done
    return 1
}

from_conda() {
    local spec log
    spec=$(row conda)
    [[ $spec ]] && command -v micromamba >/dev/null || return 1
    say "$tool: installing $spec from conda-forge"
    # --foreground lets Ctrl-C through.
    log=$(timeout --foreground 900 micromamba create -qy -p "$pkg" --override-channels -c conda-forge "$spec" 2>&1) &&
        [[ -x $pkg/bin/$tool ]] && return
    say "$tool: micromamba failed (${log##*$'\n'}); trying the official release"
    rm -rf "$pkg"
    return 1
}

fetch() {
    curl -fL --connect-timeout 20 --speed-limit 1024 --speed-time 30 --max-time 1800 --retry 2 "$@" ||
        die "cannot download ${*: -1}; check the network, or put a fitting $tool on PATH"
}

from_release() {
    local machine url sum member actual
    machine=$(uname -sm)
    case $machine in
        'Linux x86_64') read -r url sum member <<<"$(row amd64)" ;;
        'Linux aarch64') read -r url sum member <<<"$(row arm64)" ;;
    esac
    [[ ${url-} ]] || die "no $tool download for $machine; put a version that $lock accepts on PATH"
    command -v curl >/dev/null || die "curl is needed to download $tool; install curl, or put a fitting $tool on PATH"
    say "$tool: downloading $url"
    mkdir -p "$pkg/bin"
    if [[ $sum == published ]]; then
        fetch -sS -o "$pkg/sum" "$url.sha256"
        sum=sha256:$(awk '{ print $1; exit }' "$pkg/sum")
    fi
    [[ $sum =~ ^sha(256|512): ]] || die "bad checksum '$sum' for $tool in $lock; write sha256:HEX or sha512:HEX"
    fetch --progress-bar -o "$pkg/download" "$url"
    actual=$("${sum%%:*}sum" <"$pkg/download")
    actual=${sum%%:*}:${actual%% *}
    [[ $actual == "$sum" ]] ||
        die "checksum mismatch for $url: got $actual, expected $sum; try again, and if it persists check the pin in $lock"
    if [[ $member ]]; then
        tar -xOf "$pkg/download" "$member" >"$pkg/bin/$tool" || die "cannot unpack $member from $url; correct $lock"
        rm "$pkg/download"
    else
        mv "$pkg/download" "$pkg/bin/$tool"
    fi
    chmod 755 "$pkg/bin/$tool"
}

[[ -r $lock ]] || die "cannot read $lock; restore it, or correct VPC_TOOLS_LOCK"
(($#)) || die "name the tools to install, out of:$(known)"
for tool; do
    [[ $tool =~ ^[a-z0-9-]+$ && $(rows) ]] || die "unknown tool '$tool'; choose from:$(known)"
done

unfinished=
trap '[[ ! $unfinished ]] || rm -rf "$unfinished"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

for tool; do
    pin=$(rows | cksum)
    pkg=$dir/pkgs/$tool/${pin%% *}
    link=$dir/bin/$tool
    target=../pkgs/$tool/${pin%% *}/bin/$tool
    in_place && continue

    # Another run may be installing the same tool.
    mkdir -p "$dir/bin" "$dir/pkgs"
    exec 9>"$dir/pkgs/$tool.lock"
    flock -n 9 || { say "$tool: waiting for another run" && flock 9; }
    in_place && continue

    # The link goes first and comes back last, so it never leads to an outdated or partial tool.
    unfinished=$dir/pkgs/$tool
    rm -rf "$link" "$unfinished"
    from_path || from_sibling || from_conda || from_release
    ln -s "$target" "$link"
    unfinished=
done
