"""Decoders with attention and an MLP in each layer. Some files also have the family's mixture of experts."""
