"""`tritium bench counters`: exact counts of what the GPU path costs, on any machine."""
