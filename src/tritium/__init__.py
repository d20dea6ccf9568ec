"""A Triton-first LLM inference runtime."""
