"""Ops of speculative decoding: proposing drafts, lowering them, and accepting them."""
