"""A small client of OpenAI's chat API, which reads a reply as it is written."""

import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tritium.errors import EngineError, InputError

_CONNECT_SECONDS = 10
_MAX_LINE_BYTES = 1 << 24


class ReplyPiece(NamedTuple):
    """The new text in one event of a reply."""

    reasoning: str
    content: str
    finish_reason: str | None


class ChatClient:
    """Talks to the server at a URL, with or without `/v1`. Whatever goes wrong there is an `EngineError`."""

    def __init__(self, url: str, api_key: str | None) -> None:
        try:
            self.address = urlsplit(url if "://" in url else f"http://{url}")
            self.port = self.address.port
        except ValueError as error:
            raise InputError(f"--url {url!r} is not valid: {error}") from None
        if self.address.scheme not in ("http", "https") or not self.address.hostname:
            raise InputError(f"--url must be like http://127.0.0.1:30000, got {url!r}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("the API key must be printable ASCII")
        self.url = url
        self.base_path = self.address.path.rstrip("/").removesuffix("/v1") + "/v1"
        self.headers = {"Content-Type": "application/json"}
        if api_key:
            self.headers["Authorization"] = f"Bearer {api_key}"

    def first_model(self) -> str:
        """Return the name of the first model that the server lists."""
        with self._request("/models") as response:
            return str(json.loads(response.read(_MAX_LINE_BYTES))["data"][0]["id"])

    def stream(self, body: dict[str, Any]) -> Generator[ReplyPiece, None, None]:
        """Yield the pieces of a reply. Closing the generator hangs up, at which the server stops generating."""
        has_finished = False
        with self._request("/chat/completions", body | {"stream": True}) as response:
            while line := response.readline(_MAX_LINE_BYTES):
                data = line.removeprefix(b"data:").strip()
                if not line.startswith(b"data:") or data == b"[DONE]":
                    continue
                event = json.loads(data)
                if event.get("error"):
                    raise EngineError(_error_message(data))
                for choice in event["choices"]:
                    delta = choice.get("delta") or {}
                    reasoning = delta.get("reasoning_content") or delta.get("reasoning") or ""
                    has_finished |= bool(choice.get("finish_reason"))
                    yield ReplyPiece(str(reasoning), str(delta.get("content") or ""), choice.get("finish_reason"))
        if not has_finished:
            raise EngineError(f"{self.url} closed the connection before the reply had ended")

    @contextmanager
    def _request(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        """Give a successful response, and explain any failure while the block reads it."""
        connection_class = HTTPSConnection if self.address.scheme == "https" else HTTPConnection
        try:
            with closing(connection_class(self.address.hostname or "", self.port, timeout=_CONNECT_SECONDS)) as link:
                if body is None:
                    link.request("GET", self.base_path + path, headers=self.headers)
                else:
                    link.request("POST", self.base_path + path, json.dumps(body), self.headers)
                    link.sock.settimeout(None)  # a queue or a long prompt may take any time
                with link.getresponse() as response:
                    if response.status != 200:
                        raise self._refusal(response)
                    yield response
        except (OSError, HTTPException) as error:
            raise EngineError(f"cannot reach a server at {self.url}: {str(error) or repr(error)}") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise EngineError(f"{self.url} does not answer as OpenAI's API does") from None

    def _refusal(self, response: HTTPResponse) -> EngineError:
        message = _error_message(response.read(_MAX_LINE_BYTES)) or response.reason
        if response.status == 400:
            return EngineError(message)
        advice = "; give its key with --api-key" if response.status == 401 else ""
        return EngineError(f"{self.url} answered {response.status}: {message}{advice}")


def _error_message(body: bytes) -> str:
    """Return the message in an error's JSON, or else the beginning of its text."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return " ".join(body[:200].decode(errors="replace").split())
