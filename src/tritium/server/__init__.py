"""The HTTP server. Only `options` may be imported without its dependencies.

A request passes `guard` (access and limits), then one of the `routes`, which uses the `service` to reach the engine.
The routes of the three chat APIs share `chat`.
"""
