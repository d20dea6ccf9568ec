"""Keeps the text of messages from being read as the control tokens that a chat template writes.

A template gives one string, in which a tokenizer cannot tell a message's `<|im_end|>` from the template's own. So
messages are escaped before they are rendered: the first character of each control token becomes a number that no
user can predict. `ControlTokens.encode` then reads the tokens that remain as tokens, and the escaped ones as text.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import count, groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from tritium.errors import InputError

MAX_ESCAPES = 1 << 17  # control tokens that one conversation may spell

# These are digits, so that they pass unchanged through a template's filters, such as `tojson` and `upper`.
_ESCAPE = f"{secrets.randbelow(10**18):018}"
_ALIAS = f"{secrets.randbelow(10**18):018}"
_ESCAPED_CHARACTER = re.compile(_ESCAPE + r"(\d{7})")

_TAG = re.compile(r"<.+>|\[.+\]")
# An assistant's message may hold the tags of reasoning and of tool calls, and a system message may explain them.
_REPLY_TAG = re.compile(r"think|thought|channel|tool|python_tag|args?[\]_]|call_id", re.IGNORECASE)
_REPLY_ROLES = ("assistant", "system", "developer")
_MEDIA_TAG = re.compile(r"image|img|video|vision|audio|row_\d", re.IGNORECASE)


def is_escaped(text: str) -> bool:
    """Return whether the text holds an escaped control token."""
    return _ESCAPE in text


def unescape(text: str) -> str:
    """Return the text as its author wrote it."""
    return _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1])), text)


class Escaper:
    """Escapes one set of tokens."""

    def __init__(self, tokens: Collection[str]) -> None:
        self.pattern = re.compile(_longest_of(tokens))
        self.beginnings = {token[:length] for token in tokens for length in range(1, len(token))}

    def escape(self, value: Any, counter: Iterator[int]) -> Any:
        """Return a copy of a JSON-like value with every string escaped, keys included. `counter` counts escapes."""
        if isinstance(value, str):
            return self._escape_text(value, counter)
        if isinstance(value, Mapping):
            return {self.escape(key, counter): self.escape(item, counter) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, counter) for item in value]
        return value

    def _escape_text(self, text: str, counter: Iterator[int]) -> str:
        """Return a text with the first character of each token in it escaped."""
        pieces = []
        position = 0
        while match := self.pattern.search(text, position):
            if next(counter) >= MAX_ESCAPES:
                raise InputError(f"the conversation spells more than {MAX_ESCAPES} control tokens")
            pieces += [text[position : match.start()], _escape_character(match[0][0])]
            position = match.start() + 1
        rest = text[position:]

        # A template may join this text to the next, which could finish a token that begins here.
        start = max(rest.rfind("<"), rest.rfind("["))
        if start >= 0 and rest[start:].rstrip() in self.beginnings:
            rest = rest[:start] + _escape_character(rest[start]) + rest[start + 1 :]
        return "".join(pieces) + rest


class ControlTokens:
    """The control tokens of one tokenizer: its special tokens, and the added tags that a template writes."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        self.special = {token.content for token in self.added.values() if token.special and token.content.strip()}
        self.tag_ids = {
            token.content: token_id
            for token_id, token in self.added.items()
            if token.content in self.special or _TAG.fullmatch(token.content)
        }
        self.tags = re.compile(f"({_longest_of(self.tag_ids)})")
        self.escaper = lru_cache(16)(self._make_escaper)

    def escape(
        self, messages: list[dict[str, Any]], data: dict[str, Any], template: str, keeps_media: bool
    ) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Escape messages and the data that goes with them, such as tools.

        With `keeps_media`, the placeholders for media in a message's content stay tokens.
        """
        strict_escaper = self.escaper(template)
        counter = count()
        escaped = []
        for message in messages:
            content_escaper = self.escaper(template, message["role"] in _REPLY_ROLES, keeps_media)
            fields = {name: value for name, value in message.items() if name != "content"}
            escaped_message = strict_escaper.escape(fields, counter)
            escaped_message["content"] = content_escaper.escape(message["content"], counter)
            escaped.append(escaped_message)
        return escaped, strict_escaper.escape(data, counter)

    def changes_nothing(self, text: str, escaped_text: str) -> bool:
        """Return whether a prompt has the same tokens with and without its escapes."""
        return unescape(escaped_text) == text and self.tags.findall(escaped_text) == self.tags.findall(text)

    def encode(self, escaped_text: str) -> list[int]:
        """Return the ids of a rendered conversation, in which what was escaped is plain text."""
        pieces = self.tags.split(escaped_text)  # text and tags alternate
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            return self._encode_piecewise(pieces)
        pieces[0::2] = map(unescape, pieces[0::2])
        pieces[1::2] = [_alias(self.tag_ids[tag]) for tag in pieces[1::2]]
        tokenizer, real_ids = self._alias_tokenizer
        ids = []
        # Unlike `encode`, the batch call lets other threads run.
        for token_id in tokenizer.encode_batch_fast(["".join(pieces)], add_special_tokens=False)[0].ids:
            ids += [real_ids[token_id]] if token_id in real_ids else self.as_text(token_id)
        return ids

    def as_text(self, token_id: int) -> list[int]:
        """Return a token, or its characters if it is special: a Unigram model finds special tokens in plain text."""
        token = self.added.get(token_id)
        if token is None or not token.special or token_id == self.tokenizer.unk_token_id:
            return [token_id]
        return self.tokenizer.convert_tokens_to_ids(list(token.content))

    def _make_escaper(self, template: str, keeps_replies: bool = False, keeps_media: bool = False) -> Escaper:
        """Return an escaper for a template's control tokens, less those of replies or media if those are kept."""
        tokens = self.special | {tag for tag in self.tag_ids if tag in template}
        if keeps_replies:
            tokens = {token for token in tokens if not _REPLY_TAG.search(token)}
        if keeps_media:
            tokens = {token for token in tokens if not _MEDIA_TAG.search(token)}
        return Escaper(tokens)

    def _encode_piecewise(self, pieces: list[str]) -> list[int]:
        """Encode piece by piece, for a tokenizer that is written in Python."""
        ids = []
        for index, piece in enumerate(pieces):
            if index % 2:
                ids.append(self.tag_ids[piece])
            elif piece:
                ids += self.tokenizer.encode(unescape(piece), add_special_tokens=False, split_special_tokens=True)
        return ids

    @cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows each tag only by an alias, and the real id for each of its added tokens.

        It reads a prompt whole. Encoding the text between tags piece by piece would start each piece with a space.
        """
        backend = self.tokenizer.backend_tokenizer
        tokenizer = Tokenizer(backend.model)
        tokenizer.normalizer = backend.normalizer
        tokenizer.pre_tokenizer = backend.pre_tokenizer
        tokens = dict(self.added)
        for token_id in self.tag_ids.values():
            tag = tokens[token_id]
            tokens[token_id] = AddedToken(_alias(token_id), lstrip=tag.lstrip, rstrip=tag.rstrip, normalized=False)
        tokenizer.add_tokens(list(tokens.values()))
        alias_ids = {token.content: alias_id for alias_id, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {alias_ids[token.content]: token_id for token_id, token in tokens.items()}


def _escape_character(character: str) -> str:
    return f"{_ESCAPE}{ord(character):07}"


def _alias(token_id: int) -> str:
    return f"<{_ALIAS}:{token_id}>"


def _longest_of(words: Iterable[str]) -> str:
    """Return a pattern for the longest of these words. It branches as a trie, so thousands of words cost little."""
    ordered = sorted(words)
    branches = [
        re.escape(first) + _longest_of(word[1:] for word in group) if first else ""
        for first, group in groupby(ordered, key=lambda word: word[:1])
    ]
    if len(branches) == 1:
        return branches[0]
    # The empty branch sorts first, and must be tried last.
    return f"(?:{'|'.join(reversed(branches))})" if branches else "(?!)"
