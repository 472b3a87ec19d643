VERSION  ?= $(shell git describe --tags --match 'v*' --dirty 2>/dev/null || echo dev)
COMMIT   ?= $(shell git describe --always --dirty --abbrev=12 --exclude '*' 2>/dev/null || echo unknown)
FUZZTIME ?= 10s
SOAKTIME ?= 60s
ARCHES   ?= amd64 arm64
LDFLAGS  := -X main.version=$(VERSION) -X main.commit=$(COMMIT)

LINT_VERSION := v2.15.0
LINT         := build/bin/golangci-lint
NFPM_VERSION := v2.48.0

# Debian packages. Building weir and running the demo need none.
TEST_PACKAGES     := bind9-dnsutils bird2 bpftool coturn dnsdist dnsmasq-base ethtool fish groff-base iperf3 iproute2 iputils-ping libnginx-mod-stream nftables nginx-light prometheus tcpdump tmux wireguard-tools zsh
GENERATE_PACKAGES := clang-14 libbpf-dev linux-libc-dev llvm-14
BENCH_PACKAGES    := iperf3 libnginx-mod-stream nginx-light
KERNEL_PACKAGES   := busybox-static iperf3 iproute2 iputils-ping nftables qemu-system-x86 systemd wireguard-tools

export CGO_ENABLED := 0

.PHONY: build demo test lint generate check-generated bench fuzz package test-install test-kernel soak clean help

build: ## Build ./weir, a static binary
	go build -ldflags '$(LDFLAGS)' -o weir ./cmd/weir

demo: build ## Show weir at work in throwaway network namespaces
	@./weir demo

test: ## Install what the tests need and run them all; ARGS go to go test
	@.ci/install $(TEST_PACKAGES)
	@[ "$$(id -u)" = 0 ] || echo "Not root: the tests that need eBPF will be skipped."
	go test -count=1 ./... $(ARGS)

lint: ## Run go vet and golangci-lint
	go vet ./...
	@$(LINT) version --short 2>/dev/null | grep -qx '$(LINT_VERSION:v%=%)' || { \
		echo "Building golangci-lint $(LINT_VERSION), once"; \
		GOBIN='$(abspath $(dir $(LINT)))' go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION); }
	$(LINT) run

generate: ## Rebuild the BPF objects and other generated files
	@.ci/install $(GENERATE_PACKAGES)
	go generate ./...

check-generated: ## Fail if a generated file does not match its source
	@.ci/install $(GENERATE_PACKAGES)
	.ci/check-generated

bench: ## Measure weir beside nginx and wireguard-go; ARGS go to tools/bench
	@.ci/install $(BENCH_PACKAGES)
	go run ./tools/bench $(ARGS)

soak: ## Disturb a node under traffic for SOAKTIME, and check its books and its size; ARGS go to the test
	@.ci/install $(TEST_PACKAGES)
	go test -tags soak -count=1 -timeout 0 -v ./tools/e2e -run '^TestSoak$$' -soak $(SOAKTIME) $(ARGS)

fuzz: ## Run every fuzz target for FUZZTIME
	@set -e; grep -r --include='*_test.go' -o '^func Fuzz[A-Za-z0-9_]*' . | while IFS=': ' read -r file _ name; do \
		echo "$$name in $${file%/*}"; \
		go test -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZTIME) "$${file%/*}"; \
	done

package: build ## Build a .deb and a tarball for each of ARCHES, in build/dist
	@go version -m build/bin/nfpm 2>/dev/null | grep -q 'nfpm/v2.$(NFPM_VERSION)' || { \
		echo "Building nfpm $(NFPM_VERSION), once"; \
		GOBIN='$(abspath build/bin)' go install github.com/goreleaser/nfpm/v2/cmd/nfpm@$(NFPM_VERSION); }
	@VERSION='$(VERSION)' COMMIT='$(COMMIT)' ARCHES='$(ARCHES)' LDFLAGS='$(LDFLAGS)' tools/packaging/build

test-install: ARCHES = $(shell go env GOHOSTARCH)
test-install: package ## Run the demo from the packages and from a clone, outside the checkout
	@COMMIT='$(COMMIT)' tools/packaging/check

test-kernel: build ## Run smoke tests and the systemd unit on Debian's Linux 6.1, under QEMU
	@.ci/install $(KERNEL_PACKAGES)
	tools/kernel/run

clean: ## Remove what was built
	rm -rf weir build

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' Makefile
