#!/usr/bin/env bash
# Usage: hack/debian-tools.sh NAME...
# Makes .tools/bin/NAME exist: the machine's own program, or else Debian's, unpacked under .tools.
# It needs no root and installs nothing, since installing systemd-resolved would take over the machine's DNS.
# A NAME of the form tree-PACKAGE is a link to that package's files, for programs that work only at their own paths.
# VPC_TOOLS_DIR replaces .tools.
set -euo pipefail

declare -A packages=(
    [busybox]=busybox-static
    [chromium]=chromium-headless-shell
    [cni-bridge]=containernetworking-plugins
    [cni-host-local]=containernetworking-plugins
    [cni-loopback]=containernetworking-plugins
    [cni-portmap]=containernetworking-plugins
    [containerd]=containerd
    [containerd-shim-runc-v2]=containerd
    [ctr]=containerd
    [dbus-daemon]=dbus-daemon
    [ip]=iproute2
    [ip6tables]=iptables
    [iptables]=iptables
    [iptables-legacy]=iptables
    [NetworkManager]=network-manager
    [nebula]=nebula
    [nebula-cert]=nebula
    [nft]=nftables
    [nmcli]=network-manager
    [promtool]=prometheus
    [resolvectl]=systemd-resolved
    [runc]=runc
    [systemd]=systemd
    [systemd-networkd]=systemd
    [systemd-resolved]=systemd-resolved
    [tree-musl]=musl-dev
    [tree-openresolv]=openresolv
    [tree-resolvconf]=resolvconf
    [tree-ufw]=ufw
    [tree-wireguard-tools]=wireguard-tools
    [wireguard-go]=wireguard-go
)

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
dir=${VPC_TOOLS_DIR:-$root/.tools}
[[ $dir == /* ]] || dir=$PWD/$dir
apt=$dir/debian/apt

say() { echo "$*" >&2; }
die() { say "debian-tools.sh: $*" && exit 1; }

# Running it also catches an unpacked program whose libraries the machine has since replaced.
works() {
    local flag=--version
    case $name in
        busybox) flag=--list ;;
        containerd-shim-*) flag=-v ;;
        ip) flag=-V ;;
        tree-*) [[ -d $1/usr ]] && return || return ;;
    esac
    "$1" "$flag" &>/dev/null </dev/null
}

# Prints the program's path in the first of the given folders that has it.
locate() {
    local folder file files=("$name")
    case $name in
        chromium) files=(lib/chromium/chromium-headless-shell bin/chromium bin/google-chrome) ;;
        cni-*) files=("lib/cni/${name#cni-}") ;; # Not on PATH, where `bridge` is another program.
        ip*tables) files+=("$name-nft") ;;       # The plain name is a link that only installing makes.
        wireguard-go) files+=(wireguard) ;;      # Some packages call it that.
    esac
    for folder; do
        # Beside the folder, which need not exist: a package may have nothing but its plugins.
        [[ $name != cni-* && $name != chromium ]] || folder=${folder%/*}
        for file in "${files[@]}"; do
            if [[ $folder == /* && -x $folder/$file && ! $folder -ef $dir/bin ]]; then
                echo "$folder/$file"
                return
            fi
        done
    done
    return 1
}

apt_get() { timeout --foreground 900 apt-get -c "$apt/apt.conf" "$@"; }

update_lists() {
    mkdir -p "$apt/lists/partial" "$apt/cache/archives/partial"
    # The machine's sources and proxies apply, but not its hooks, which write outside this folder.
    cat >"$apt/apt.conf" <<END
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
#clear Acquire::IndexTargets::deb::DEP-11;
Dir::State::Lists "$apt/lists";
Dir::Cache "$apt/cache";
Dir::Log "$apt";
APT::Sandbox::User "$(id -un)";
Acquire::Languages "none";
Acquire::Retries "2";
Acquire::http::Timeout "30";
Acquire::https::Timeout "30";
END
    apt_get -qq update || die "cannot fetch the package lists; check the network and apt's sources"
}

# Unpacks the package, and those of its dependencies that the machine lacks, into $tree.
unpack() {
    local needed deb from=$package
    # Some releases package it apart.
    if [[ $name == promtool ]] && apt_get --simulate install promtool &>/dev/null; then from=promtool; fi
    needed=$(apt_get --simulate --no-install-recommends --reinstall install "$from" | awk '$1 == "Inst" { print $2 }') ||
        die "apt cannot provide $package; install $name another way"
    rm -rf "$tree" "$work"
    mkdir -p "$work/tree"
    # shellcheck disable=SC2086 # One word for each package.
    (cd "$work" && apt_get -qq download $needed) || die "cannot download $package; check the network and try again"
    for deb in "$work"/*.deb; do dpkg -x "$deb" "$work/tree"; done
    mv "$work/tree" "$tree"
}

# The wrapper finds the tree from its own path, so the checkout can move.
wrap() {
    local program folder libs='' extensions=''
    program=$(locate "$tree"/{usr/,}{bin,sbin,lib/systemd}) || return
    for folder in "$tree"/{usr/,}lib/*-linux-*{,/systemd,/pulseaudio}; do
        [[ ! -d $folder ]] || libs+=${libs:+:}\$tree${folder#"$tree"}
        [[ ! -d $folder/xtables ]] || extensions="XTABLES_LIBDIR=\"\$tree${folder#"$tree"}/xtables\" "
    done
    cat >"$tree/$name" <<END
#!/bin/sh
tree=\$(dirname "\$(readlink -f "\$0")")
${extensions}LD_LIBRARY_PATH="$libs" exec "\$tree${program#"$tree"}" "\$@"
END
    chmod 755 "$tree/$name" && works "$tree/$name"
}

(($#)) || die "name the programs to provide, out of: ${!packages[*]}"
wanted=()
for name; do
    [[ $name && ${packages[$name]-} ]] || die "unknown program '$name'; choose from: ${!packages[*]}"
    works "$dir/bin/$name" || wanted+=("$name")
done
((${#wanted[@]})) || exit 0

mkdir -p "$dir/bin" "$dir/debian"
exec 9>"$dir/debian/lock"
flock -n 9 || { say "waiting for another run" && flock 9; }
work=$dir/debian/unfinished
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT
trap 'exit 143' TERM

IFS=: read -ra path <<<"$PATH"
missing=()
updated=
for name in "${wanted[@]}"; do
    works "$dir/bin/$name" && continue # The run we waited for may have provided it.
    package=${packages[$name]}
    tree=$dir/debian/$package
    rm -f "$dir/bin/$name"
    if [[ $name == tree-* ]] && command -v apt-get >/dev/null; then
        say "$name: unpacking the package $package"
        [[ $updated ]] || update_lists
        updated=yes
        unpack
        ln -s "../debian/$package" "$dir/bin/$name"
    elif found=$(locate "${path[@]}" {/usr,}/{sbin,lib/systemd}) && works "$found"; then
        say "$name: using $found"
        ln -s "$found" "$dir/bin/$name"
    elif command -v apt-get >/dev/null && command -v dpkg >/dev/null; then
        say "$name: unpacking the package $package"
        if ! wrap; then
            [[ $updated ]] || update_lists
            updated=yes
            unpack
            wrap || die "the package $package has no $name that runs here; install $name another way"
        fi
        ln -s "../debian/$package/$name" "$dir/bin/$name"
    else
        missing+=("$name")
    fi
done
((${#missing[@]} == 0)) || die "missing, and there is no apt to fetch from: ${missing[*]}; install with your package manager"
