"""Speculative decoding: a drafter proposes tokens, and one pass of the target verifies them."""
