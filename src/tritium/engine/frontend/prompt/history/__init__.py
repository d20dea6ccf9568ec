"""Finds out which conversations a chat template takes, and adapts any other to it."""
