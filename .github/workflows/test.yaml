name: Test

on:
  push:
    # Tags are tested by the release workflow.
    branches: ["**"]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  RUSTUP_TOOLCHAIN: "1.95"
  CARGO_INCREMENTAL: "0"

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt --no-self-update
          --target aarch64-apple-darwin,x86_64-pc-windows-msvc

      # No restore-keys: cargo never prunes target/, so a cache built on an older one would only grow.
      - uses: actions/cache@v5
        with:
          path: |
            ~/.cargo/registry/cache
            ~/.cargo/registry/index
            target/cross
            target/debug
            .tools
          key: test-${{ runner.arch }}-${{ env.RUSTUP_TOOLCHAIN }}-${{ hashFiles('Cargo.*', 'src/*/Cargo.toml', 'hack/**') }}

      # The kubelet needs real root, which a user namespace does not give.
      - name: make test
        run: |
          sudo modprobe br_netfilter
          sudo --preserve-env=RUSTUP_TOOLCHAIN,CARGO_INCREMENTAL \
            env PATH="$PATH" CARGO_HOME="$HOME/.cargo" RUSTUP_HOME="$HOME/.rustup" CI=true make test

      - name: Make root's files readable for the cache
        run: sudo chown -R "$(id -u):$(id -g)" "$HOME/.cargo" target .tools

  # No cluster runs on these systems, so they run the unit tests of the crates that their programs are built from.
  desktop:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, windows-2025]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --no-self-update

      - name: Unit tests
        run: cargo test --locked --lib --workspace --exclude=vpc-{operator,manager,relay,node,gateway}

      - name: Install and start the programs
        run: |
          cargo install --locked --debug --path . --root installed
          installed/bin/kubectl-vpc --version
          # With no relay to join, the agent still opens its state, its proxy and its status socket.
          echo token >token
          cp e2e/fixtures/v1/laptop/ca.crt .
          installed/bin/vpc-dataplane agent --userspace --network demo --relay 127.0.0.1:9 --name runner \
            --token-file token --ca-file ca.crt --admin-addr 127.0.0.1:9100 &
          trap 'kill $!' EXIT
          for _ in {1..60}; do
            status=$(installed/bin/vpc-dataplane status 2>&1) || true
            [[ $status != *"waiting for a relay"* ]] || break
            sleep 1
          done
          grep "waiting for a relay" <<<"$status"
          # The proxy has no network to offer, but it must know its own user and reach loopback.
          curl --fail --noproxy '' --proxy http://127.0.0.1:1080 http://127.0.0.1:9100/livez
