"""OpenAI's Responses API, as a translation to the chat path."""

from tritium.server.routes.responses.route import router

__all__ = ["router"]
