"""Benchmarks. `python -m bench --help` lists the comparisons; docs/performance.md gives the method."""
