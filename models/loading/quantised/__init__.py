"""Quantised weights: what a config declares, how each format's tensors are read, and how layers come to hold them."""
