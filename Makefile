# Every target does its own set-up in .venv, given Rust and Python 3.10 or later.
# ARGS goes to pytest, the demo or the benchmark.

PYTHON ?= python3
PROFILE ?= dev
DIST ?= dist
BIN := .venv/bin
UV := $(or $(shell command -v uv),$(BIN)/uv)
INSTALL := $(UV) pip install --python $(BIN)/python --compile-bytecode
EXTENSION := python/firesteel/_core.abi3.so
LIBRARY := $(or $(CARGO_TARGET_DIR),target)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))/libfiresteel_core.so

.PHONY: test test-versions test-install bench-memory test-cuda sanitize-cuda demo bench sweep zoo lint wheel develop release

test: develop
	cargo test --workspace
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-cuda: develop
	FIRESTEEL_TEST_DEVICE=cuda cargo test -p firesteel-cuda
	$(BIN)/pytest --device cuda $(ARGS)

# The caching allocator would hide an access that strays into another tensor. Graph capture needs it, though.
SANITIZE := compute-sanitizer --error-exitcode 1 --report-api-errors no
sanitize-cuda: develop
	for tool in memcheck racecheck synccheck; do \
		FIRESTEEL_TEST_DEVICE=cuda cargo test -p firesteel-cuda --test gpu \
			--config "target.'cfg(unix)'.runner = '$(SANITIZE) --tool $$tool'" || exit; \
	done
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(SANITIZE) $(BIN)/pytest --device cuda tests/cuda/test_cuda.py \
		-k "not (bad_index or captured or replayed or 32_bits or launches or shares or waits)"

demo: release
	$(BIN)/python examples/finetune.py $(ARGS)

bench: release
	$(INSTALL) --group bench
	$(BIN)/python bench/page.py $(ARGS)

bench-memory: release
	$(BIN)/python bench/memory_budget.py $(ARGS)

sweep: release
	$(BIN)/python -m tools.sweep programs
	$(BIN)/python -m tools.sweep programs --breaks --count 2000
	$(BIN)/python -m tools.sweep operators --write docs/reference/operators.md
	for kind in twice batched; do \
		$(BIN)/python -m tools.sweep programs --backward $$kind --count 1000 || exit; \
		$(BIN)/python -m tools.sweep operators --backward $$kind || exit; \
	done
	$(BIN)/python -m tools.sweep.passes
	$(BIN)/python -m tools.sweep strides
	MALLOC_PERTURB_=129 $(BIN)/python -m tools.sweep convolutions
	$(BIN)/python -m tools.sweep functions
	FIRESTEEL_SWEEP=64 cargo test --release -p firesteel-cpu --lib math

zoo: release
	$(BIN)/python -m tools.zoo --write docs/reference/models.md $(ARGS)
	cargo build --release -p firesteel-run
	$(BIN)/python -m tools.zoo --export $(or $(CARGO_TARGET_DIR),target)/release/firesteel-run $(ARGS)

lint: .venv/.dependencies
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

# Zig links against an old glibc. Its own unwinder would crash on libtorch's exceptions, so the system's goes first.
wheel: .venv/.dependencies
	$(INSTALL) --group wheel
	PATH="$(CURDIR)/$(BIN):$$PATH" maturin build --release --zig --compatibility manylinux_2_28 --out $(DIST) \
		-- -C link-arg=$$(cc -print-file-name=libgcc_s.so.1)

# Each installs into fresh environments outside the checkout, and runs there with no compiler on PATH.
test-versions: .venv/.dependencies
	$(BIN)/python tools/install.py versions $(ARGS)

test-install: .venv/.dependencies
	$(BIN)/python tools/install.py sources $(ARGS)

# A rename swaps the extension in, so that running processes keep the old one.
develop: .venv/.editable
	cargo build --profile $(PROFILE) -p firesteel-bindings
	@cmp -s $(LIBRARY) $(EXTENSION) || { cp $(LIBRARY) $(EXTENSION).$$$$ && mv $(EXTENSION).$$$$ $(EXTENSION); }

release:
	@$(MAKE) --no-print-directory develop PROFILE=release

$(BIN)/python:
	if command -v uv >/dev/null; then uv venv --python $(PYTHON) .venv; else $(PYTHON) -m venv .venv; fi

.venv/.dependencies: pyproject.toml | $(BIN)/python
	test -x $(UV) || $(BIN)/python -m pip install --quiet uv
	$(INSTALL) --requirements pyproject.toml --group dev
	touch $@

# This registers the backend's entry point. From then on, `develop` needs only cargo.
.venv/.editable: | .venv/.dependencies
	PATH="$(CURDIR)/$(BIN):$$PATH" MATURIN_PEP517_ARGS="--profile $(PROFILE)" \
		$(INSTALL) --no-deps --no-build-isolation --editable .
	touch $@
