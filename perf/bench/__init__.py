"""The benchmarks behind `tritium bench`, and their workloads."""
