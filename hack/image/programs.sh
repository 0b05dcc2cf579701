#!/usr/bin/env bash
# Usage: hack/image/programs.sh ROOT PROGRAM...
# Copies programs, stripped, to ROOT/usr/local/bin, with the libraries that they need to run and to resolve names.
set -euo pipefail
umask 022

die() { echo "programs.sh: $*" >&2 && exit 1; }
root=${1:?name the folder to fill}
command -v strip >/dev/null || die "strip is missing; install binutils"

# The image has no ld.so.cache, so every library goes beside the C library, where the loader looks by itself.
libc=$(ldd "$BASH" | awk '$1 == "libc.so.6" { print $3 }')
[[ $libc ]] || die "this needs Linux with the GNU C library; use the Dockerfile instead"
libraries=${libc%/*}

copy_libraries() {
    local name arrow path
    while read -r name arrow path _; do
        [[ $path != not || $arrow != '=>' ]] || die "$1 needs $name, which this machine lacks"
        if [[ $name == /* ]]; then
            install -D "$name" "$root$name" # The loader.
        elif [[ $arrow == '=>' ]]; then
            install -D "$path" "$root$libraries/$name"
        fi
    done < <(LD_LIBRARY_PATH=${2-} ldd "$1" 2>/dev/null) # It fails for a static program.
}

mkdir -p "$root/usr/local/bin" "$root/etc"
for program in "${@:2}"; do
    [[ -x $program ]] || die "there is no program $program"
    name=${program##*/}
    program=$(readlink -f "$program")
    search=
    # A wrapper from debian-tools.sh lies at the top of the tree that holds the program and its libraries.
    if [[ $(head -c2 "$program") == '#!' ]]; then
        tree=${program%/*}
        search=$(printf '%s:' "$tree"/{usr/,}lib/*-linux-*)
        program=$(find "$tree" -path "*bin/$name" -print -quit)
    fi
    strip -o "$root/usr/local/bin/$name" "$program"
    chmod 755 "$root/usr/local/bin/$name"
    copy_libraries "$program" "${search%:}"
done

# Before version 2.34 the C library loads its resolvers at run time.
for module in "$libraries"/libnss_{files,dns}.so.2; do
    [[ ! -e $module ]] || { install -D "$module" "$root$module" && copy_libraries "$module"; }
done
echo 'hosts: files dns' >"$root/etc/nsswitch.conf"
