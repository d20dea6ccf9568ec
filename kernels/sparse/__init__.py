"""Sparse and compressed attention: the indexer that selects keys, and the compressor that pools them."""
