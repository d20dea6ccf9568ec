"""`bench counters`: what the GPU path costs, counted exactly on any machine."""
