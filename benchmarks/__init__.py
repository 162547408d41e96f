"""Measures cloudckpt against other checkpoint libraries on Linux: `python -m benchmarks --help`."""
