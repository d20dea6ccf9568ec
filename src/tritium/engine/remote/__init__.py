"""A frontend in another process than its core: `client` is the frontend's half, and `host` the core's."""
