"""Benchmarks, with their peers. The method is in docs/performance.md."""
