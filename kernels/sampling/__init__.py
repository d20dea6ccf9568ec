"""Sampling the next token, and masking the logits by a grammar."""
