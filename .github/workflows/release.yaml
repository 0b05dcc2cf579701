name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    # Naming the shell turns on pipefail.
    shell: bash

jobs:
  # First, so that a wrong tag or chart stops the release before anything is published.
  chart:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    outputs:
      version: ${{ steps.names.outputs.version }}
      image: ${{ steps.names.outputs.image }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Check the tag against the versions
        id: names
        env:
          REPOSITORY: ${{ github.repository }}
        run: |
          version=${GITHUB_REF_NAME#v}
          expect() {
            [[ $2 == "$version" ]] && return
            echo "::error::The tag is $GITHUB_REF_NAME, but $1 is $2. Make them agree, and tag again."
            exit 1
          }
          expect "the version in Cargo.toml" "$(sed -n 's/^version = "\(.*\)"$/\1/p' Cargo.toml)"
          for key in version appVersion; do
            expect "$key in Chart.yaml" "$(yq ".$key" charts/vpc-operator/Chart.yaml)"
          done
          printf '%s\n' "version=$version" "image=ghcr.io/${REPOSITORY,,}" >>"$GITHUB_OUTPUT"

      - name: Package the chart with this repository's image
        env:
          VERSION: ${{ steps.names.outputs.version }}
          IMAGE: ${{ steps.names.outputs.image }}
        run: |
          hack/tools.sh helm
          yq --inplace '.image.repository = strenv(IMAGE)' charts/vpc-operator/values.yaml
          .tools/bin/helm package charts/vpc-operator --destination dist
          .tools/bin/helm template vpc-operator dist/*.tgz --namespace vpc-system --kube-version 1.34.0 |
            grep -F "$IMAGE:$VERSION"

      - uses: actions/upload-artifact@v6
        with:
          name: chart
          path: dist/*.tgz
          if-no-files-found: error

  test:
    needs: chart
    uses: ./.github/workflows/test.yaml

  binaries:
    needs: chart
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      NAME: vpc-operator-${{ needs.chart.outputs.version }}-linux-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update

      # The runner's own glibc would rule out RHEL 9, Debian 12 and Ubuntu 22.04.
      - name: Build against glibc 2.28
        run: |
          docker run --rm --user "$(id -u):$(id -g)" --volume "$PWD:/src" --workdir /src \
            --volume "$(rustc --print sysroot):/rust:ro" --env RUSTC=/rust/bin/rustc --env CARGO_HOME=/tmp/cargo \
            "quay.io/pypa/manylinux_2_28_$(uname -m)" \
            /rust/bin/cargo install --locked --no-track --path . --root "dist/$NAME"

      - name: Pack
        run: |
          "dist/$NAME/bin/vpc-dataplane" --version
          cp deploy/kubectl_complete-vpc "dist/$NAME/bin/"
          cp -r LICENSE deploy/systemd "dist/$NAME/"
          tar --create --gzip --owner=0 --group=0 --numeric-owner --file "dist/$NAME.tar.gz" --directory dist "$NAME"

      - uses: actions/upload-artifact@v6
        with:
          name: binaries-${{ matrix.arch }}
          path: dist/*.tar.gz
          if-no-files-found: error

  desktop-binaries:
    needs: chart
    strategy:
      matrix:
        include:
          - {platform: darwin-arm64, runner: macos-15}
          - {platform: darwin-amd64, runner: macos-15-intel}
          - {platform: windows-amd64, runner: windows-2025}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    env:
      RUSTUP_TOOLCHAIN: "1.95"
      NAME: vpc-operator-${{ needs.chart.outputs.version }}-${{ matrix.platform }}
      # Without this, the Windows programs would need the Visual C++ runtime to be installed.
      CARGO_TARGET_X86_64_PC_WINDOWS_MSVC_RUSTFLAGS: -Ctarget-feature=+crt-static
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update

      - name: Build
        run: |
          cargo install --locked --no-track --path . --bin kubectl-vpc --bin vpc-dataplane --root "dist/$NAME"

      - name: Pack
        run: |
          "dist/$NAME/bin/vpc-dataplane" --version
          cp LICENSE "dist/$NAME/"
          tar --create --gzip --file "dist/$NAME.tar.gz" --directory dist "$NAME"

      - uses: actions/upload-artifact@v6
        with:
          name: binaries-${{ matrix.platform }}
          path: dist/*.tar.gz
          if-no-files-found: error

  # Each on its own architecture: compiling under emulation is many times slower.
  images:
    needs: [chart, test, binaries, desktop-binaries]
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    env:
      TAG: ${{ needs.chart.outputs.image }}:${{ needs.chart.outputs.version }}-${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Build
        run: |
          docker build --tag "$TAG" --build-arg "VERSION=${GITHUB_REF_NAME#v}" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" .

      - name: Push
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker push "$TAG"

  publish:
    needs: [chart, images]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
    env:
      VERSION: ${{ needs.chart.outputs.version }}
      IMAGE: ${{ needs.chart.outputs.image }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - uses: actions/download-artifact@v7
        with:
          merge-multiple: true
          path: dist

      - name: Publish the image
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION"-{amd64,arm64}

      - name: Publish the chart
        run: |
          hack/tools.sh helm
          .tools/bin/helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          .tools/bin/helm push "dist/vpc-operator-$VERSION.tgz" "oci://$IMAGE/charts"

      - name: Publish the release
        working-directory: dist
        run: |
          ../hack/krew.sh "$VERSION" "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" vpc-operator-*.tar.gz >vpc.yaml
          sha256sum vpc-operator-* >SHA256SUMS
          flags=(--verify-tag --generate-notes)
          [[ $VERSION != *-* ]] || flags+=(--prerelease)
          gh release create "$GITHUB_REF_NAME" vpc-operator-* vpc.yaml SHA256SUMS "${flags[@]}" \
            --notes "Image: \`$IMAGE:$VERSION\`. Chart: \`oci://$IMAGE/charts/vpc-operator\`, version $VERSION."
