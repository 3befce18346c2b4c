# Each target first installs the Debian packages that it needs, and says so.

# Every package must compile on these too: 32-bit, big-endian, and without RDMA.
PLATFORMS = linux/arm64 linux/386 linux/s390x darwin/arm64 windows/amd64

.PHONY: demo test lint generate bench-mlx5

demo:
	@scripts/demo

test:
	@scripts/require guest compiler peers
	go test -race ./...
	CGO_ENABLED=0 GOVERBS_TEST_BOOT=1 go test -count=1 -p=2 -timeout=30m ./...
	go run ./internal/cmd/guesttest

lint:
	@files=$$(gofmt -l .) && test -z "$$files" || { echo "needs gofmt:" $$files; exit 1; }
	go vet ./...
	linter=$$(go -C tools tool -n golangci-lint) && "$$linter" run
	@set -e; for p in $(PLATFORMS); do \
		echo "go build and go vet for $$p"; \
		export CGO_ENABLED=0 GOOS=$${p%/*} GOARCH=$${p#*/}; \
		go build ./...; go vet ./...; \
	done

generate:
	@scripts/require compiler
	go generate ./...

# For the flags, run: make bench-mlx5 ARGS=-h
bench-mlx5:
	@scripts/require compiler
	@CGO_ENABLED=1 go -C bench run ./mlx5 $(ARGS)
