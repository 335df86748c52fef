# `run` and `test` need only Rust. The other targets say what else they need.

RELEASE := $(or $(CARGO_TARGET_DIR),target)/release
BENCH := $(abspath $(RELEASE)/../bench)
BENCH_CFLAGS := -std=gnu11 -O2 -Wall -Wextra
TRIAL := $(abspath $(RELEASE)/../mpi-test/prefix)
OPEN_MPI_5 := $(abspath $(RELEASE)/../mpi-test/openmpi)
WITH_OPEN_MPI_5 := -I$(OPEN_MPI_5)/include -L$(OPEN_MPI_5)/lib -Wl,-rpath,$(OPEN_MPI_5)/lib -lmpi
SCRIPTS := .ci/run provider/*.sh tests/*.sh tests/mpi/*.sh tests/network/*.sh tests/guest/*.sh tests/guest/suites/*.sh tests/guest/init

OPEN_MPI := openmpi-bin libopenmpi-dev
JUDGES := iproute2 python3-scapy tshark

PREFIX ?= /usr/local
SHARE = $(DESTDIR)$(PREFIX)/share

# Given a program and its Debian packages, installs them if it is missing.
need = command -v $(1) || { apt-get update && apt-get install -y $(2); }

.PHONY: run test fuzz soak lint bench guest-test guest-test-roce release install mpi-test mpi-test-wide mpi-test-crowds mpi-test-network wire-test

# Two processes exchange tagged messages. ARGS passes flags on.
run:
	cargo run --release --package tagwire-cli -- exchange $(ARGS)

test:
	cargo test
	tests/outside.sh

# Needs a C++ compiler, and installs cargo-fuzz. FUZZ_TARGETS picks some targets. The search runs
# without AddressSanitizer, which would cut its speed to a third, and all that it keeps is then
# run again with it. `descriptors` is quick enough to search with it, and with comparisons traced.
FUZZ_SECONDS ?= 60
FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/fuzz_targets/*.rs)))
FUZZ_FLAGS := -max_len=1024 -timeout=60 -entropic=0 -print_final_stats=1
fuzz: export RUSTC_BOOTSTRAP=1
# Otherwise malloc gives each input's memory back, and the next one faults it in again.
fuzz: export GLIBC_TUNABLES=glibc.malloc.trim_threshold=0x10000000:glibc.malloc.mmap_threshold=0x2000000
fuzz:
	$(call need,c++,g++)
	cargo fuzz --version 2>/dev/null || cargo install --locked cargo-fuzz --version '^0.13'
	set -e; for target in $(FUZZ_TARGETS); do \
		inputs="fuzz/corpus/$$target fuzz/seeds/$$target"; mkdir -p $$inputs; \
		quick='--target-dir fuzz/target/quick --sanitizer none --no-trace-compares'; \
		[ $$target != descriptors ] || quick=; \
		cargo fuzz run $$quick $$target $$inputs -- $(FUZZ_FLAGS) -max_total_time=$(FUZZ_SECONDS); \
		cargo fuzz run $$target $$inputs -- $(FUZZ_FLAGS) -runs=0; \
	done

# 10,000 seeded runs under fault plans. It keeps the checks of overflow that a release build drops.
soak:
	cargo run --package tagwire-trials --bin soak -- $(ARGS)

# The program and the libfabric provider. Needs libfabric 1.17 or later, with its development
# files. On Debian, as root, it is installed if it is missing.
release:
	echo '#include <rdma/fabric.h>' | cc -E - >/dev/null 2>&1 || { apt-get update && apt-get install -y libfabric-dev; }
	cargo build --release --package tagwire-cli --package tagwire-provider

install: release
	install -D -m 755 $(RELEASE)/tagwire "$(DESTDIR)$(PREFIX)/bin/tagwire"
	install -D -m 644 $(RELEASE)/libtagwire_fi.so "$(DESTDIR)$(PREFIX)/lib/libfabric/libtagwire-fi.so"
	$(RELEASE)/tagwire man-pages "$(SHARE)/man/man1"
	install -d "$(SHARE)/bash-completion/completions" "$(SHARE)/zsh/site-functions" "$(SHARE)/fish/vendor_completions.d"
	$(RELEASE)/tagwire completions bash >"$(SHARE)/bash-completion/completions/tagwire"
	$(RELEASE)/tagwire completions zsh >"$(SHARE)/zsh/site-functions/_tagwire"
	$(RELEASE)/tagwire completions fish >"$(SHARE)/fish/vendor_completions.d/tagwire.fish"

# Needs shellcheck.
lint:
	cargo fmt --all --check
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	cargo clippy --workspace --all-targets -- -D warnings
	cargo clippy --manifest-path fuzz/Cargo.toml --all-targets -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc --workspace --no-deps --document-private-items
	shellcheck $(SCRIPTS)

# Needs micromamba, to install Open MPI 5, and valgrind. On Debian, as root, that is installed
# if it is missing. SECTIONS picks some. That of UCX needs what guest-test does.
bench:
	$(call need,valgrind,valgrind)
	tests/mpi/conda.sh openmpi $(OPEN_MPI_5)
	$(MAKE) install PREFIX=$(BENCH) DESTDIR=
	ln -sfn $(OPEN_MPI_5) $(BENCH)/openmpi
	cc $(BENCH_CFLAGS) tests/mpi/mpi_probe.c -o $(BENCH)/mpi_probe $(WITH_OPEN_MPI_5)
	cc $(BENCH_CFLAGS) cli/benches/speed/sweep.c -o $(BENCH)/sweep $(WITH_OPEN_MPI_5)
	cc $(BENCH_CFLAGS) cli/benches/speed/mpi_patterns.c -o $(BENCH)/mpi_patterns $(WITH_OPEN_MPI_5)
	cc $(BENCH_CFLAGS) cli/benches/speed/way_in.c -o $(BENCH)/way_in $(WITH_OPEN_MPI_5)
	cc $(BENCH_CFLAGS) cli/benches/speed/provider_cost.c -o $(BENCH)/provider_cost -lfabric
	cargo bench --package tagwire-cli --bench speed -- $(BENCH) $(SECTIONS)

# Needs Debian on x86-64, and root the first time, to build the guest. SUITES picks some.
guest-test: release $(RELEASE)/mpi_checks
	tests/guest/run.sh $(RELEASE)/tagwire $(SUITES)

# Linux's drivers on Ethernet ports, and Soft-RoCE as a peer, which takes minutes. Needs root.
guest-test-roce: release
	tests/guest/run.sh $(RELEASE)/tagwire roce-linux roce-commands roce-rxe

$(RELEASE)/mpi_checks: tests/mpi/mpi_checks.c
	$(call need,mpicc,$(OPEN_MPI))
	mkdir -p $(@D)
	mpicc -std=c11 -O2 -Wall -Wextra -pthread $< -o $@

# conda-forge's Open MPI 5, and Debian 12's Open MPI 4. Needs micromamba, Debian, and root the
# first time, to install the tools.
mpi-test:
	$(MAKE) install DESTDIR= PREFIX="$(TRIAL)"
	tests/mpi/run.sh "$(TRIAL)" openmpi
	tests/mpi/run.sh "$(TRIAL)" debian

# Jobs of 90 and 128 ranks on Open MPI 5, which take minutes.
mpi-test-crowds:
	$(MAKE) install DESTDIR= PREFIX="$(TRIAL)"
	tests/mpi/run.sh "$(TRIAL)" openmpi crowds

# What mpi-test runs, on conda-forge's MPICH 5 and PyPI's Intel MPI.
mpi-test-wide:
	$(MAKE) install DESTDIR= PREFIX="$(TRIAL)"
	tests/mpi/run.sh "$(TRIAL)" mpich
	tests/mpi/run.sh "$(TRIAL)" intel

# The programs of Open MPI 5 and MPICH on two network namespaces, without loss and with it, and
# under Slurm. Needs root.
mpi-test-network:
	$(MAKE) install DESTDIR= PREFIX="$(TRIAL)"
	tests/mpi/run.sh "$(TRIAL)" openmpi network
	tests/mpi/run.sh "$(TRIAL)" mpich network

# tshark and scapy judge the emulator's RoCEv2, and the guarantees are tested on two network
# namespaces. Needs Debian and root, and installs the judges.
wire-test:
	dpkg --status $(JUDGES) >/dev/null 2>&1 || { apt-get update && apt-get install -y $(JUDGES); }
	cargo build --bin tagwire --example every_opcode
	tests/network/hosts.sh tests/network/judges.sh $(RELEASE)/../debug/tagwire $(RELEASE)/../debug/examples/every_opcode
	cargo test --no-run --test guarantees
	tests/network/hosts.sh cargo test --offline --test guarantees
