"""Runs a program on fake tensors, and writes down the ATen operators that it comes to."""
