"""The worker: it holds the weights and the KV cache on one device, and runs steps there."""
