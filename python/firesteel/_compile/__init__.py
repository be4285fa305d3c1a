"""Decides what is recorded and handed to Rust: a whole graph, variants of it, pieces, or nothing."""
