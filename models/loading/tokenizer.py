"""Loads a checkpoint's tokenizer so that it gives the ids with which the model was trained."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

# Before version 5, transformers let `add_bos_token` overrule tokenizer.json in these classes, and in no others.
_CLASSES_WITH_BOS_FLAG = "LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer"
# These are published with a Python script in place of a chat template.
_BUILT_IN_TEMPLATES = ("deepseek_v32", "deepseek_v4")


def load_tokenizer(source: Any, revision: str | None, trust_remote_code: bool, read_json: Callable[[str], Any]) -> Any:
    """Load the tokenizer at `source`. `read_json` gives the contents of one of its files, or None if it is absent."""
    config = read_json("tokenizer_config.json") or {}
    declared_class = (config.get("tokenizer_class") or "").removesuffix("Fast")
    runs_own_code = trust_remote_code and "auto_map" in config

    tokenizer: Any
    if declared_class == "LlamaTokenizer" and not runs_own_code and _is_byte_level(read_json("tokenizer.json")):
        # DeepSeek declares Llama's class, which would put word marks in place of the file's byte-level rules.
        tokenizer = PreTrainedTokenizerFast.from_pretrained(source, revision=revision or "main")
    else:
        tokenizer = AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)

    if not config and read_json("tekken.json") is not None and read_json("tokenizer.json") is None:
        # Mistral's own library begins every text with BOS. transformers converts the file without naming that token.
        tokenizer.bos_token = "<s>"
        tokenizer.eos_token = "</s>"
        _set_add_bos_token(tokenizer, True)

    add_bos_token = config.get("add_bos_token")
    if declared_class in _CLASSES_WITH_BOS_FLAG and isinstance(add_bos_token, bool):
        _set_add_bos_token(tokenizer, add_bos_token)
    return tokenizer


def built_in_chat_template(model_type: str) -> str | None:
    """Return our own chat template for a type of model that is published without one."""
    if model_type not in _BUILT_IN_TEMPLATES:
        return None
    return (Path(__file__).parent / "chat_templates" / f"{model_type}.jinja").read_text("utf-8")


def _is_byte_level(definition: dict[str, Any] | None) -> bool:
    """Return whether the contents of a tokenizer.json describe a byte-level tokenizer."""
    if definition is None:
        return False
    return '"ByteLevel"' in json.dumps([definition.get("pre_tokenizer"), definition.get("decoder")])


def _set_add_bos_token(tokenizer: Any, add_bos_token: bool) -> None:
    """Make the tokenizer begin a text with its BOS token or not, and end it as it did before."""
    if not getattr(tokenizer, "is_fast", False) or tokenizer.bos_token_id is None:
        return
    ids = tokenizer.encode("a")
    adds_bos = ids[:1] == [tokenizer.bos_token_id]
    adds_eos = ids[-1:] == [tokenizer.eos_token_id]
    if adds_bos != add_bos_token:
        tokenizer.add_eos_token = adds_eos
        tokenizer.add_bos_token = add_bos_token
