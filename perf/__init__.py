"""Checks, workloads and benchmarks."""
