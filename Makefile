# Each target first installs the Debian packages that it needs, and says so.

# Every package must compile on these, with or without RDMA.
PLATFORMS = $(filter linux/%,$(shell go tool dist list)) darwin/arm64 freebsd/amd64 windows/amd64
TESTED = $(addprefix linux/,amd64 386 arm64 arm ppc64le riscv64 s390x)
# How long make soak walks at random on each device, whose guest has two hours in all.
SOAK = 10m

MODULES = . bench test/netcompat test/release
PRODUCT = $(shell go list -f '{{if .GoFiles}}{{.ImportPath}}{{end}}' ./... | grep -vE '/(examples|internal|test)/')
TOOLS = $(CURDIR)/tools/bin

# As in the tests' own builds, whose packages are then found in the build cache.
export CGO_ENABLED = 0

.PHONY: demo test test-host test-guests test-emulated soak lint generate api bench-mlx5 bench-efa bench-bus bench-rxe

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
	$(MAKE) --no-print-directory bench-mlx5 bench-efa ARGS='-time 0' >/dev/null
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

# The compiler and the linters spend a quarter less time with a larger heap.
lint: export GOGC = 400
lint: export GOMEMLIMIT = 3GiB
lint:
	@scripts/require compiler
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "needs gofmt:" $$files; exit 1; }
	go -C tools build -ldflags=-w -o bin/ tool ./crossvet
	@$(MAKE) --no-print-directory $(MODULES:%=lint/%)
	@set -e; echo "go generate"; before=$$(git diff); go generate ./...; after=$$(git diff); \
		test "$$before" = "$$after" || { echo "go generate changed a tracked file: see git diff"; exit 1; }
	@$(MAKE) --no-print-directory -j2 $(PLATFORMS:%=compile/%)

lint/bench: export CGO_ENABLED = 1
lint/%:
	@echo "go mod tidy, vet and golangci-lint in $*"
	@cd $* && go mod tidy -diff && "$(TOOLS)/crossvet" ./... && "$(TOOLS)/golangci-lint" run

# Everything is type-checked and vetted, tests included, and the product is built: where no
# test runs it, without optimization, in half the time.
compile/%:
	@echo "vet and go build for $*"
	@export GOOS=$(*D) GOARCH=$(*F); "$(TOOLS)/crossvet" ./... && \
		go build -ldflags=-w $(if $(filter $*,$(TESTED)),,-gcflags='all=-N -l -dwarf=false') $(PRODUCT)

generate:
	@scripts/require compiler
	go generate ./...

# Records additions to the API in api/.
api:
	go -C test/release test -count=1 -run Stays -update

# The benchmarks take flags in ARGS, such as ARGS=-h. They run in bench/.
# RDMA_CORE is the prefix of a second rdma-core to compare with, or empty for the system's alone.
RDMA_CORE ?= $(shell scripts/rdma-core)

bench-mlx5 bench-efa: bench-%:
	@scripts/require compiler
	@CGO_ENABLED=1 go -C bench run ./$* -rdma-core '$(RDMA_CORE)' $(ARGS)

bench-bus:
	@scripts/require guest compiler
	@go -C bench run ./bus -rdma-core '$(RDMA_CORE)' $(ARGS)

bench-rxe:
	@scripts/require guest compiler
	@go -C bench run ./rxe -rdma-core '$(RDMA_CORE)' $(ARGS)
