"""The hierarchical cache: KV pages in host memory and in storage, below the device's prefix cache."""
