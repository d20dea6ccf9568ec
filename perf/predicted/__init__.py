"""`tritium bench predicted`: the times of fixed cases on an H100, predicted without one."""
