# Every target does its own set-up, given Rust and Python 3.10 or later.

PROFILE ?= dev
EXTENSION := python/firesteel/_core.abi3.so
LIBRARY := $(or $(CARGO_TARGET_DIR),target)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))/libfiresteel_core.so

.PHONY: develop

# A rename swaps the extension in, so that running processes keep the old one.
develop:
	cargo build --profile $(PROFILE) -p firesteel-python
	@cmp -s $(LIBRARY) $(EXTENSION) || { cp $(LIBRARY) $(EXTENSION).$$$$ && mv $(EXTENSION).$$$$ $(EXTENSION); }
