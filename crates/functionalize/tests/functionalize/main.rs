//! Snapshots pin the structure, and random programs are held against the interpreter of traces.
//! Eager PyTorch judges gradients, in the Python tests.

mod generate;
mod random;
mod snapshots;
