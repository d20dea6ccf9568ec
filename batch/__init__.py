"""Requests, scheduling, pages, the prefix cache and lowering."""
