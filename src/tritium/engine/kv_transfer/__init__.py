"""Moves KV pages to host memory, to storage, and from a prefill server to a decode server."""
