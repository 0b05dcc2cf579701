.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help demo dev test lint cross-check wine unit simulation e2e simulate soak fuzz bench generate image cluster-tools pod-tools e2e-tools test-programs

BIN := .tools/bin
# What the agent meets on ordinary hosts.
HOST_TOOLS := nft iptables ip6tables iptables-legacy wireguard-go dbus-daemon systemd systemd-networkd systemd-resolved \
	resolvectl NetworkManager nmcli tree-musl tree-openresolv tree-resolvconf tree-ufw tree-wireguard-tools chromium
E2E := cargo test --locked --test e2e --

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  %-12s %s\n", $$1, $$2 }' Makefile

# Without ip, as without namespaces, it runs in userspace mode.
demo: ## Fetch a page by its service name, on a private cluster that is gone afterwards
	@hack/tools.sh etcd kube-apiserver kubectl helm
	@hack/debian-tools.sh ip || true
	@$(E2E) --demo

dev: cluster-tools ## Leave the demo's cluster running until Ctrl-C
	@hack/identity-provider.sh || true
	@$(E2E) --dev

# Each of its builds is of another kind, so none would use what an incremental one stores.
test: export CARGO_INCREMENTAL := 0
# The end-to-end tests leave a fifth of the machine idle, which is about what the cross-check needs.
test: lint test-programs unit simulation ## Everything that CI runs
	@nice -n 19 hack/cross-check.sh --quiet & $(MAKE) --no-print-directory e2e; status=$$?; wait $$! && exit $$status

lint: ## Format, clippy, and the checks of scripts, chart, alert rules and workflows
	@hack/tools.sh shellcheck helm actionlint
	@hack/debian-tools.sh promtool
	cargo fmt --check
	rustfmt --check --edition 2024 fuzz/src/lib.rs fuzz/targets/*.rs
	cargo clippy --locked --all-targets -- -D warnings
	$(BIN)/shellcheck hack/*.sh hack/image/*.sh .ci/run deploy/kubectl_complete-vpc src/manager/proxy/run.sh
	$(BIN)/helm lint --strict --kube-version 1.34.0 charts/vpc-operator
	$(BIN)/promtool check rules charts/vpc-operator/files/alerts.yaml
	$(BIN)/promtool test rules charts/vpc-operator/tests/alerts.test.yaml
	$(BIN)/actionlint -shellcheck $(BIN)/shellcheck
	hack/identity-provider.sh --lint
	hack/console-lint.sh

cross-check: ## Type-check and lint the programs for macOS and Windows
	hack/cross-check.sh

wine: cluster-tools ## Run the Windows programs in the folder PROGRAMS under Wine, against a private cluster
	$(E2E) --wine $(abspath $(PROGRAMS))

unit: ## Unit tests, and the check that generated files are current
	cargo test --locked --lib -- $(if $(KUBERNETES_SELECTION_CASES),--include-ignored)

simulation: ## The simulator's fixed seeds and scenarios
	cargo test --locked --test simulation

simulate: ## Simulate a network through faults; SEED=n picks the scenario, SEED=1-100 a range, and TRACE=1 prints all
	@cargo test --locked --quiet --test simulation -- --seed '$(or $(SEED),$(shell date +%s))'

e2e: e2e-tools ## End-to-end tests; ONLY=text picks those whose name contains it
	$(E2E) $(ONLY)

soak: cluster-tools ## A long run of changes and faults; SEED=n replays one, and STEPS=n sets its length
	@hack/debian-tools.sh nft
	$(E2E) --soak

# With no unsafe code of ours to sanitize, stable Rust will do. The lock file gives it the same dependencies.
fuzz: fuzz/Cargo.toml ## Fuzz each parser for FUZZ_SECONDS (60), with cargo-fuzz; ONLY=text picks those whose name contains it
	@cargo fuzz --version >/dev/null 2>&1 || { echo 'cargo-fuzz is missing: run `cargo install cargo-fuzz`'; exit 1; }
	@cp Cargo.lock fuzz/
	@targets=$$(cargo fuzz list | grep -F -e '$(ONLY)') || { echo 'no target has "$(ONLY)" in its name'; exit 1; }; \
	for target in $$targets; do \
		cargo fuzz run --sanitizer none $(FUZZ_FLAGS) $$target -- \
			-max_total_time=$(or $(FUZZ_SECONDS),60) -timeout=10 -rss_limit_mb=512 || exit; \
	done

fuzz/Cargo.toml: fuzz/Cargo.toml.in fuzz/targets
	@{ cat $<; for name in $(basename $(notdir $(wildcard fuzz/targets/*.rs))); do \
		printf '\n[[bin]]\nname = "%s"\npath = "targets/%s.rs"\n' $$name $$name; \
	done; } >$@

bench: cluster-tools ## Benchmarks, in release mode; ONLY=text picks those whose name contains it, and WIREGUARD_GO=path adds that peer
	@hack/tools.sh kube-proxy kube-controller-manager
	@hack/debian-tools.sh nft nebula nebula-cert wireguard-go tree-wireguard-tools tree-openresolv
	@hack/gotatun.sh
	cargo build --locked --release --bin vpc-manager --bin vpc-dataplane
	cargo test --locked --profile harness --test e2e -- --bench $(ONLY)

generate: ## Write crds/, the chart's copy, docs/reference/api.md and docs/reference/commands.md from the code
	REGENERATE=1 cargo test --locked --lib generated_files

image: ## Write the image to target/image.tar, without a Docker engine; IMAGE=name:tag names it
	@hack/image.sh target/image.tar

# One build keeps both cores busy where two would not, and the downloads run beside it. `e2e` reports their failures.
test-programs:
	@$(MAKE) --no-print-directory e2e-tools & cargo test --locked --no-run --lib --test e2e --test simulation; status=$$?; wait; exit $$status

# Without one of these programs its tests are skipped, and say so. With CI set, they fail.
e2e-tools: cluster-tools pod-tools
	@hack/debian-tools.sh $(HOST_TOOLS) || for tool in $(HOST_TOOLS); do hack/debian-tools.sh $$tool || true; done
	@hack/tools.sh kube-proxy prometheus coredns || true
	@hack/envoy.sh || true
	@hack/identity-provider.sh || true

cluster-tools:
	@hack/tools.sh etcd kube-apiserver kubectl helm
	@hack/debian-tools.sh ip

# Only root can run pods, so nobody else waits for these.
pod-tools:
ifeq ($(shell id -u),0)
	@hack/tools.sh kube-controller-manager kube-scheduler kubelet || true
	@hack/debian-tools.sh containerd containerd-shim-runc-v2 ctr runc iptables busybox \
		cni-bridge cni-host-local cni-loopback cni-portmap || true
endif
