"""Benchmarks. Each runs as `python -m benchmarks.NAME FOLDER`, and the manual has their figures."""
