"""Measurements that the docs quote. Run one from the repository root: `python -m benchmarks.overlap`."""
