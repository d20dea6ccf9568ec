"""The published chat templates that `trl` ships, and a tiny model that has one and says what a test tells it to."""

import re
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest

from support import byte_tokenizer, save_tiny
from tritium.models.loading.tokenizer import built_in_chat_template

BUILT_IN = ["deepseek_v32", "deepseek_v4"]
EOS_TOKEN = "<|eos|>"
# Published tokenizers make special tokens of tags like the first, and plain added tokens of tags like the second.
_SPECIAL = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[\w\u2581]+\uff5c>|\[/?[A-Z_]{4,}\]")
_ADDED = re.compile(
    r"</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|assistant)>|\uff5cDSML\uff5c"
)


def _folder():
    spec = find_spec("trl")  # importing it would take seconds
    return Path(spec.origin).parent / "chat_templates" if spec else None


def template_names():
    """Return the names of the published templates, without trl's own variants for training. None without trl."""
    paths = sorted(_folder().glob("*.jinja")) if _folder() else []
    return [path.stem for path in paths if not path.stem.endswith("_training")]


def template_source(name):
    """Return a published or built-in template's text, or skip the test if trl is not installed."""
    if name in BUILT_IN:
        return built_in_chat_template(name)
    if not _folder():
        pytest.skip("trl is not installed")
    return (_folder() / f"{name}.jinja").read_text()


def template_tokenizer(source, has_marker_tokens=True):
    """Return a tokenizer of bytes with this template. Its tags are tokens, or else only the turn's end is one."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": EOS_TOKEN, "bos_token": "<|bos|>"})
    if has_marker_tokens:
        tokenizer.add_tokens(sorted(set(_SPECIAL.findall(source))), special_tokens=True)
        tokenizer.add_tokens(sorted(set(_ADDED.findall(source))))
    tokenizer.chat_template = source
    return tokenizer


def save_with_template(folder, source, has_marker_tokens=True, context=16384):
    """Save a tiny model with this template. Only `EOS_TOKEN` ends its replies."""
    tokenizer = template_tokenizer(source, has_marker_tokens)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": context, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    path = save_tiny(folder, eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(path)
    return path


@contextmanager
def forced_replies(site, *replies):
    """Make a served model give these replies in turn, and then the last one again. Each is a text or its token ids.

    The tokens really are sampled, under a grammar that takes the place of the request's own. This yields a list that
    gets the token ids of each request's prompt.
    """
    input_processor = site.service.input_processor
    make_request = input_processor._generation_request
    prompts = []

    def make_forced_request(arguments, stream):
        request, windows = make_request(arguments, stream)
        reply = replies[min(len(prompts), len(replies) - 1)]
        prompts.append(request.tokens.tolist())
        ids = input_processor.tokenizer.encode(reply, add_special_tokens=False) if isinstance(reply, str) else reply
        grammar = "start: " + (" ".join(f"<[{token}]>" for token in ids) or '""')
        request.params = replace(request.params, json_schema=None, regex=None, ebnf=grammar)
        return request, windows

    with patch.object(input_processor, "_generation_request", make_forced_request):
        yield prompts
