# Each target first installs the Debian packages that it needs, and says so.

# Every package must compile on these, with or without RDMA.
PLATFORMS = $(filter linux/%,$(shell go tool dist list)) darwin/arm64 freebsd/amd64 windows/amd64
TESTED = $(addprefix linux/,amd64 386 arm64 arm ppc64le riscv64 s390x)
# How long make soak walks at random on each device, whose guest has two hours in all.
SOAK = 10m

MODULES = . bench test/netcompat test/release

.PHONY: demo test test-host test-guests test-emulated soak lint generate api bench-mlx5 bench-bus bench-rxe

demo:
	@scripts/demo

# Neither half keeps two cores busy all the time, so they run side by side.
test:
	@scripts/require guest foreign compiler peers
	@$(MAKE) --no-print-directory -k -j2 test-guests test-host test-emulated

MATRIX = go run ./internal/rig/cmd/guesttest

test-guests:
	@scripts/require guest foreign compiler peers
	$(MATRIX)

test-host:
	@scripts/require guest foreign compiler peers
	go -C bench run ./rxe -trips 10 -kib 64 -runs 1 >/dev/null
	$(MAKE) --no-print-directory bench-mlx5 ARGS='-time 0' >/dev/null
	go -C bench run ./bus -rows 'SEND 8 B.*alone|READ (8|64) B|ADD.*alone' >/dev/null
	$(MATRIX) -host -p 1 -rows ^host/

test-emulated:
	@scripts/require foreign
	$(MATRIX) -host -p 1 -rows ^emulated/

soak:
	@scripts/require guest compiler
	@set -e; for device in rxe mlx5; do \
		echo "soaking $$device"; \
		CGO_ENABLED=1 go test -race -count=1 -timeout=0 \
			-exec "go run $(CURDIR)/internal/rig/cmd/guest -device $$device -cpus 2 -memory 2048 -timeout 2h" \
			./test/safety -run 'Walk|Cycles' -soak $(SOAK) $(ARGS); \
	done

lint:
	@scripts/require compiler
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "needs gofmt:" $$files; exit 1; }
	@set -e; linter=$$(go -C tools tool -n golangci-lint); for m in $(MODULES); do \
		echo "go mod tidy, go vet and golangci-lint in $$m"; \
		(cd $$m; go mod tidy -diff; go vet ./...; "$$linter" run); \
	done
	@set -e; echo "go generate"; before=$$(git diff); go generate ./...; after=$$(git diff); \
		test "$$before" = "$$after" || { echo "go generate changed a tracked file: see git diff"; exit 1; }
	@$(MAKE) --no-print-directory -j2 $(PLATFORMS:%=compile/%)

# Code that no test runs is compiled without optimization, in half the time.
compile/%:
	@echo "go build and go vet for $*"
	@export CGO_ENABLED=0 GOOS=$(*D) GOARCH=$(*F); \
		set -- $(if $(filter $*,$(TESTED)),,-gcflags='all=-N -l -dwarf=false'); \
		go build -ldflags=-w "$$@" ./... && go vet "$$@" ./...

generate:
	@scripts/require compiler
	go generate ./...

# Records additions to the API in api/.
api:
	go -C test/release test -count=1 -run Stays -update

# The benchmarks take flags in ARGS, such as ARGS=-h. They run in bench/.
# RDMA_CORE is the prefix of a second rdma-core to compare with, or empty for the system's alone.
RDMA_CORE ?= $(shell scripts/rdma-core)

bench-mlx5:
	@scripts/require compiler
	@CGO_ENABLED=1 go -C bench run ./mlx5 -rdma-core '$(RDMA_CORE)' $(ARGS)

bench-bus:
	@scripts/require guest compiler
	@go -C bench run ./bus -rdma-core '$(RDMA_CORE)' $(ARGS)

bench-rxe:
	@scripts/require guest compiler
	@go -C bench run ./rxe -rdma-core '$(RDMA_CORE)' $(ARGS)
