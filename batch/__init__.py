"""The batch of each step: requests, the scheduler, the KV cache's pages, and kernel arguments (lowering)."""
