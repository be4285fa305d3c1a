"""Holds compiled functions against eager, on generated programs and on PyTorch's OpInfo database.

Run `python -m tools.sweep --help` from the root of the repository.
"""
