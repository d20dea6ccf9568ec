"""Speculative decoding: a drafter guesses tokens, and one pass of the target verifies them."""
