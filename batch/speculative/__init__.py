"""The scheduler's side of speculative decoding: how many tokens to draft, and their kernel arguments."""
