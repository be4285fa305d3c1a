"""The parts of `python -m firesteel`."""
