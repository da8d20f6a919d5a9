# docs/internals/development.md describes these targets.

LINT_VERSION := v2.16.0
LINT := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/tallygate/golangci-lint-$(LINT_VERSION)/golangci-lint

# The latest tag, or else the commit, in a form that is also a valid Debian version.
VERSION := $(or $(shell git describe --tags --match 'v[0-9]*' --dirty 2>/dev/null | sed 's/^v//; y/-/+/'),\
	$(shell TZ=UTC git log -1 --format=0.0.0+%cd.%h --date=format-local:%Y%m%d%H%M 2>/dev/null),0.0.0)
VERSION_LDFLAGS = -X tallygate/internal/cli.release=$(VERSION)
PREFIX = /usr/local
# zsh and dash do not expand the tilde in PREFIX=~/.local.
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(PREFIX))
PLATFORMS = linux/amd64 linux/arm64 darwin/amd64 darwin/arm64
DIST = dist
DIST_FLAGS = -trimpath
SAMPLE = unreleased

export CGO_ENABLED = 0

.PHONY: build install dist demo test lint lint-console test-real sample dev bench

build:
	go build -ldflags '$(VERSION_LDFLAGS)' -o bin/tallygate .

install: bin/share
	install -d '$(DESTDIR)$(PREFIX)/bin'
	install bin/tallygate '$(DESTDIR)$(PREFIX)/bin'
	umask 022 && cp -R bin/share '$(DESTDIR)$(PREFIX)'

bin/share: build
	mkdir -p $@/bash-completion/completions $@/zsh/site-functions $@/fish/vendor_completions.d
	bin/tallygate completion bash >$@/bash-completion/completions/tallygate
	bin/tallygate completion zsh >$@/zsh/site-functions/_tallygate
	bin/tallygate completion fish >$@/fish/vendor_completions.d/tallygate.fish
	chmod -R go=rX $@

dist: bin/share
	rm -rf $(DIST)/build $(DIST)/tallygate_* && mkdir -p $(DIST)/build && cp -R bin/share $(DIST)/build
	for p in $(PLATFORMS); do \
		GOOS=$${p%/*} GOARCH=$${p#*/} \
			go build $(DIST_FLAGS) -ldflags '-s -w $(VERSION_LDFLAGS)' -o $(DIST)/build/$$p/tallygate . || exit; \
	done
	deploy/dist.sh $(DIST) $(VERSION) $(PLATFORMS)

demo: build
	bin/tallygate demo

test:
	go test $(ARGS) ./...

# With ARGS, only the Go linter runs.
lint: $(LINT) $(if $(ARGS),,lint-console)
	$(LINT) run --allow-parallel-runners $(ARGS)

lint-console: node_modules/.package-lock.json
	node_modules/.bin/tsc
	node_modules/.bin/oxlint internal/console

node_modules/.package-lock.json: package.json package-lock.json
	npm ci --no-audit --no-fund

$(LINT):
	GOBIN=$(@D) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(LINT_VERSION)

# -p 1: each package starts its own servers. -parallel 4: the tests mostly wait.
# -count 1: the test cache does not track the dependency on bin/tallygate.
test-real:
	go test -tags real -p 1 -parallel 4 -count 1 -timeout 30m $(ARGS) ./test/...

sample:
	go test -tags real -count 1 -run WriteSample ./test/formats \
		-keep '$(CURDIR)/test/formats/testdata/$(SAMPLE)' -binary '$(BINARY)'

dev:
	@go build -o bin/dev ./test/servers/dev
	@bin/dev

bench:
	go build -o bin/bench ./test/bench
	bin/bench $(ARGS)
