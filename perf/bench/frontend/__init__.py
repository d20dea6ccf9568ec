"""`bench frontend` measures the CPU time of a streamed token, in a real frontend worker and in the core."""
