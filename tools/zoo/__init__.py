"""Public architectures at small sizes, trained and run beside eager. See `python -m tools.zoo --help`."""
