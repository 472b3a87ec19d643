VERSION  ?= $(shell git describe --tags --match 'v*' --dirty 2>/dev/null || echo dev)
COMMIT   ?= $(shell git describe --always --dirty --abbrev=12 --exclude '*' 2>/dev/null || echo unknown)
FUZZTIME ?= 10s

LINT_VERSION := v2.15.0
LINT         := build/bin/golangci-lint

# Debian packages. Building weir and running the demo need none.
TEST_PACKAGES     := bind9-dnsutils bird2 bpftool coturn dnsdist dnsmasq-base ethtool iperf3 iproute2 iputils-ping wireguard-tools
GENERATE_PACKAGES := clang-14 libbpf-dev linux-libc-dev llvm-14
BENCH_PACKAGES    := iperf3 libnginx-mod-stream nginx-light

export CGO_ENABLED := 0

.PHONY: build demo test lint generate check-generated bench fuzz clean help

build: ## Build ./weir, a static binary
	go build -ldflags '-X main.version=$(VERSION) -X main.commit=$(COMMIT)' -o weir ./cmd/weir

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

fuzz: ## Run every fuzz target for FUZZTIME
	@set -e; grep -r --include='*_test.go' -o '^func Fuzz[A-Za-z0-9_]*' . | while IFS=': ' read -r file _ name; do \
		echo "$$name in $${file%/*}"; \
		go test -run '^$$' -fuzz "^$$name\$$" -fuzztime $(FUZZTIME) "$${file%/*}"; \
	done

clean: ## Remove what was built
	rm -rf weir build

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "%-16s %s\n", $$1, $$2 }' Makefile
