#!/usr/bin/env bash
# Usage: hack/krew.sh VERSION HOMEPAGE ARCHIVE...
# Prints the krew manifest for a release's archives, whose names end in -OS-ARCH.tar.gz.
set -euo pipefail
(($# >= 3)) || { echo "usage: hack/krew.sh VERSION HOMEPAGE ARCHIVE..." >&2 && exit 1; }
version=$1 homepage=$2

cat <<END
apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: vpc
spec:
  version: v$version
  homepage: $homepage
  shortDescription: Join and diagnose vpc-operator's networks
  description: |
    Shows the state of vpc-operator's private networks, explains why a member
    cannot be reached, and joins this or another machine to a network.
  platforms:
END
for archive in "${@:3}"; do
    name=$(basename "$archive" .tar.gz)
    IFS=- read -r os arch <<<"${name#"vpc-operator-$version-"}"
    [[ $os == windows ]] && suffix=.exe || suffix=
    sum=$(sha256sum <"$archive")
    # `kubectl vpc connect` runs the agent that lies beside the plugin.
    cat <<END
    - selector:
        matchLabels: {os: $os, arch: $arch}
      uri: $homepage/releases/download/v$version/$name.tar.gz
      sha256: "${sum%% *}"
      files:
        - {from: $name/bin/kubectl-vpc$suffix, to: .}
        - {from: $name/bin/vpc-dataplane$suffix, to: .}
        - {from: $name/LICENSE, to: .}
      bin: kubectl-vpc$suffix
END
done
