"""Paged attention: the op, and a file for each implementation."""
