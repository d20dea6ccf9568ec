"""Reads a prompt: its text or conversation, its control tokens and its media. `reader` is the way in."""
