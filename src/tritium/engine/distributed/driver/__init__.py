"""The driver's side of distributed inference: it routes requests, and sends each replica's work to its ranks."""
