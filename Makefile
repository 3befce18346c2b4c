# Each target first installs the Debian packages that it needs, and says so.

# Every package must compile on these too: 32-bit, big-endian, and without RDMA.
PLATFORMS = linux/arm64 linux/386 linux/s390x darwin/arm64 windows/amd64
# How long make soak walks at random on each device, whose guest has two hours in all.
SOAK = 10m

MODULES = . bench

.PHONY: demo test soak lint generate bench-mlx5 bench-rxe

demo:
	@scripts/demo

test:
	@scripts/require guest compiler peers
	go test -race ./...
	CGO_ENABLED=0 GOVERBS_TEST_BOOT=1 go test -count=1 -p=2 -timeout=30m ./...
	CGO_ENABLED=1 go -C bench test ./...
	go -C bench run ./rxe -trips 10 -runs 1 >/dev/null
	go run ./internal/cmd/guesttest

soak:
	@scripts/require guest compiler
	@set -e; for device in rxe mlx5; do \
		echo "soaking $$device"; \
		CGO_ENABLED=1 go test -race -count=1 -timeout=0 \
			-exec "go run $(CURDIR)/internal/cmd/guest -device $$device -cpus 2 -memory 2048 -timeout 2h" \
			./internal/safety -run 'Walk|Cycles' -soak $(SOAK) $(ARGS); \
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
	@set -e; for p in $(PLATFORMS); do \
		echo "go build and go vet for $$p"; \
		export CGO_ENABLED=0 GOOS=$${p%/*} GOARCH=$${p#*/}; \
		go build ./...; go vet ./...; \
	done

generate:
	@scripts/require compiler
	go generate ./...

# The benchmarks take flags in ARGS, such as ARGS=-h. They run in bench/.
bench-mlx5:
	@scripts/require compiler
	@CGO_ENABLED=1 go -C bench run ./mlx5 $(ARGS)

bench-rxe:
	@scripts/require guest compiler
	@go -C bench run ./rxe $(ARGS)
