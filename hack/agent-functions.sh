#!/usr/bin/env bash
# Writes the list of functions that build.rs links together, by running the benchmark's agents under valgrind.
set -euo pipefail

cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
command -v valgrind >/dev/null || { echo "agent-functions.sh: install valgrind first" >&2 && exit 1; }
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

BENCH_AGENT_WRAPPER="valgrind -q --tool=callgrind --demangle=no --compress-strings=no --dump-every-bb=20000000 --callgrind-out-file=$work/%p" \
    BENCH_ROUNDS=1 BENCH_WAYS=direct,relayed,websocket,userspace make bench ONLY=packets
# The hash at the end of a name changes from build to build.
sed -nE 's/^c?fn=(_ZN[A-Za-z0-9_.$]*)17h[0-9a-f]{16}E.*/\1/p; s/^c?fn=((_R|ring_core)[A-Za-z0-9_]*).*/\1/p' "$work"/* |
    LC_ALL=C sort -u >src/bin/agent-functions.txt
