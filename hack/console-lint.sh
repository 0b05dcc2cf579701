#!/usr/bin/env bash
# Lints and type-checks the console's JavaScript, with the ESLint and TypeScript that hack/identity-provider.sh installs.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
"$root/hack/identity-provider.sh"
cd "${VPC_TOOLS_DIR:-$root/.tools}/identity-provider"
rm -rf console
cp -r "$root/src/cli/ui/page" console
# TypeScript knows the browser's globals, and reports the undefined ones.
node_modules/.bin/eslint --max-warnings 0 --rule 'no-undef: off' console
node_modules/.bin/tsc --noEmit --strict --checkJs --target es2022 --module es2022 --lib es2023,dom,dom.iterable --skipLibCheck console/*.js
