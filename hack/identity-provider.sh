#!/usr/bin/env bash
# Usage: hack/identity-provider.sh [--lint]
# Makes .tools/bin/identity-provider exist: npm's oidc-provider, set up by e2e/identity_provider. VPC_TOOLS_DIR replaces .tools.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
dir=${VPC_TOOLS_DIR:-$root/.tools}
source=$root/e2e/identity_provider
die() { echo "identity-provider.sh: $*" >&2 && exit 1; }

node -e 'process.exit(URL.parse ? 0 : 1)' 2>/dev/null || die "Node.js 20.18 or later is needed, with npm; install it"
mkdir -p "$dir/bin" "$dir/identity-provider"
cd "$dir/identity-provider"
cp "$source"/*.{js,json} .
if ! cmp -s package-lock.json node_modules/installed.json; then
    echo "identity-provider: installing it with npm" >&2
    timeout --foreground 900 npm ci --silent --ignore-scripts --no-audit --no-fund || die "npm failed; check the network"
    cp package-lock.json node_modules/installed.json
fi
# shellcheck disable=SC2016 # The wrapper finds the folder from its own path, so the checkout can move.
printf '#!/bin/sh\nexec node "$(dirname "$0")/../identity-provider/server.js"\n' >../bin/identity-provider
chmod 755 ../bin/identity-provider

if [[ ${1-} == --lint ]]; then
    node_modules/.bin/eslint --max-warnings 0 ./*.js
    node_modules/.bin/tsc --noEmit --strict --checkJs --skipLibCheck --module nodenext --types node server.js
fi
