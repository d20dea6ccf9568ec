"""Shape buckets, regional compilation, graphs, streams and builds for absent GPUs."""
