"""Throughput, learning and equivalence benchmarks. docs/performance.md and docs/results.md have their figures."""
