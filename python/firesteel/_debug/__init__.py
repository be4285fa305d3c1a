"""`explain` and verify mode, and what they share with the minifier and the doctor.

An `observer` sees each compile and run. A `trial` runs a graph on `copies`, so that it leaves no trace. `compare` holds
one outcome to another, within the noise that `rounding` measures, and `shrink` cuts down a `case` that fails.
"""
