"""Benchmarks. Each runs as `python -m benchmarks.NAME FOLDER`, and docs/benchmarks.md has their figures."""
