"""Benchmarks: `python -m benchmarks --help`. Every figure is a ratio to a peer in the same run."""
