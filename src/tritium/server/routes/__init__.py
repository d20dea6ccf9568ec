"""The routes, with a module for each API or group of routes. Each module has a `router`, which `app` includes."""
