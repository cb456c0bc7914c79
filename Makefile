TARGET := $(or $(CARGO_TARGET_DIR),target)
JOB_TESTS := RANKWEAVE=$(TARGET)/debug/rankweave scripts/job-tests

PREFIX ?= /usr/local

.PHONY: build install run bench test test-slow test-cuda test-hip check-release record-release

build:
	@scripts/install-packages build
	cargo build --locked --release $(FEATURES:%=--features %)

install: build
	scripts/install $(TARGET)/release "$(DESTDIR)$(PREFIX)"

run: build
	@mkdir -p out
	scripts/local-mpirun -n 4 $(TARGET)/release/rankweave run jobs/summa_2x2.toml --output out/summa_2x2.h5

# The benchmark in C. docs/performance.md says how to run it.
bench: build
	$(MAKE) -C apps/bench LIB=$(abspath $(TARGET))/release

# The command and the libraries that the job tests use have the strict test device in them.
test:
	@scripts/install-packages test
	cargo test --locked
	cargo build --locked --features rankweave/testing
	$(JOB_TESTS)
	scripts/python-tests

# Whether all that has been released is still there. record-release then adds what is new to the listings.
check-release record-release:
	cargo build --locked --features rankweave/testing
	tests/release/guard.py $(TARGET)/debug $(if $(filter record-release,$@),--record)

# Sizes past 32 bits. They need 12 GB of memory and 5 GB of disk.
test-slow:
	@scripts/install-packages test
	DEADLINE=1200 cargo test --locked --test suite -- --ignored --test-threads 1
	RANKWEAVE_TEST_SLOW=1 $(JOB_TESTS) test_files.py -k over_2_gib

# The tests and benchmarks on this machine's NVIDIA or AMD GPUs.
test-cuda test-hip: test-%:
	@scripts/install-packages test
	scripts/pack-gpu-suite $(TARGET)/gpu-suite $(filter hip,$*)
	RANKWEAVE_TEST_BACKENDS=$* $(TARGET)/gpu-suite/scripts/gpu-suite library jobs embed python bench
