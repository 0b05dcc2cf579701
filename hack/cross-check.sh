#!/usr/bin/env bash
# Usage: hack/cross-check.sh [CARGO_FLAG...]
# Type-checks and lints the programs for macOS and Windows. It links nothing, so it needs neither system's SDK.
# VPC_TOOLS_DIR replaces .tools.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."

targets=(aarch64-apple-darwin x86_64-pc-windows-msvc)
# conda-forge has no standard library for macOS with Rust 1.95.
conda_version=1.96.0
toolchain=$(realpath -m "${VPC_TOOLS_DIR:-.tools}/pkgs/rust/$conda_version")

has_targets() {
    local target
    for target in "${targets[@]}"; do [[ -d $(rustc --print target-libdir --target "$target") ]] || return; done
}

from_conda() {
    local target packages=("rust=$conda_version")
    for target in "$(rustc --print host-tuple)" "${targets[@]}"; do packages+=("rust-std-$target=$conda_version"); done
    if [[ ! -e $toolchain/complete ]]; then
        command -v micromamba >/dev/null || return
        rm -rf "$toolchain"
        micromamba create -qy -p "$toolchain" --no-deps --override-channels -c conda-forge "${packages[@]}" || return
        touch "$toolchain/complete"
    fi
    PATH=$toolchain/bin:$PATH
}

has_targets || from_conda || rustup target add "${targets[@]}" ||
    { echo "cross-check.sh: install Rust's standard library for ${targets[*]}" >&2 && exit 1; }

# Some crates build C code, which only linking needs.
export TARGET_CC=$PWD/hack/no-cc.sh TARGET_AR=$PWD/hack/no-cc.sh
# It is called by its own name, since cargo would prefer rustup's to the one on PATH.
exec cargo-clippy clippy --locked --package vpc-operator --target-dir target/cross "${targets[@]/#/--target=}" "$@" \
    -- -D warnings
