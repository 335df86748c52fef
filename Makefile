# `run` and `test` need only Rust. The other targets say what else they need.

RELEASE := $(or $(CARGO_TARGET_DIR),target)/release
SCRIPTS := .ci/run provider/*.sh tests/*.sh tests/guest/*.sh tests/guest/suites/*.sh tests/guest/init

PREFIX ?= /usr/local

.PHONY: run test lint bench guest-test release install

# Two processes exchange tagged messages. ARGS passes flags on.
run:
	cargo run --release --package tagwire-cli -- exchange $(ARGS)

test:
	cargo test
	tests/outside.sh

# The program and the libfabric provider. Needs libfabric 1.17 or later, with its development
# files. On Debian, as root, it is installed if it is missing.
release:
	echo '#include <rdma/fabric.h>' | cc -E - >/dev/null 2>&1 || { apt-get update && apt-get install -y libfabric-dev; }
	cargo build --release --package tagwire-cli --package tagwire-provider

install: release
	install -D -m 755 $(RELEASE)/tagwire "$(DESTDIR)$(PREFIX)/bin/tagwire"
	install -D -m 644 $(RELEASE)/libtagwire_fi.so "$(DESTDIR)$(PREFIX)/lib/libfabric/libtagwire-fi.so"

# Needs shellcheck.
lint:
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --workspace --all-targets -- -D warnings
	cargo clippy --manifest-path fuzz/Cargo.toml --all-targets -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --workspace --no-deps --document-private-items
	shellcheck $(SCRIPTS)

# Needs Open MPI. On Debian, as root, it is installed if it is missing.
bench: $(RELEASE)/mpi_probe
	cargo bench --package tagwire-cli --bench speed -- $(abspath $(RELEASE)) $(SECTIONS)

$(RELEASE)/mpi_probe: tests/mpi/mpi_probe.c
	command -v mpicc || { apt-get update && apt-get install -y openmpi-bin libopenmpi-dev; }
	mkdir -p $(@D)
	mpicc -std=c11 -O2 -Wall -Wextra $< -o $@

# Needs Debian on x86-64, and root the first time, to build the guest. SUITES picks some.
guest-test:
	cargo build --release --package tagwire-cli
	tests/guest/run.sh $(RELEASE)/tagwire $(SUITES)
