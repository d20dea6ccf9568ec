"""Anthropic's Messages API, as a translation to the chat path."""

from tritium.server.routes.anthropic.route import router

__all__ = ["router"]
