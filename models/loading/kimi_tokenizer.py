"""Reads the `tiktoken.model` of Moonshot's Kimi models into a fast tokenizer, without the checkpoint's Python code.

That file has only the tokens' bytes and ranks. The pattern that splits a text into words is in Moonshot's code, so it
is repeated here, and the special tokens are in tokenizer_config.json.
"""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tritium.errors import InputError
from tritium.models.loading.files import ModelFiles

RANKS_FILE = "tiktoken.model"
_MOONSHOT_CLASSES = "tokenization_kimi.TikTokenTokenizer", "tokenization_moonshot.TikTokenTokenizer"
_NUM_RESERVED_IDS = 256  # after the last rank, for special tokens
_NAMED_TOKENS = "bos_token", "eos_token", "unk_token", "pad_token"

# The pattern is that of OpenAI's o200k, except that a run of Chinese characters is a word of its own.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
SPLIT_PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_WORD_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class KimiTokenizer(PreTrainedTokenizerFast):
    """A fast tokenizer that shows tools to its chat template with their keys sorted, as Moonshot's does."""

    def apply_chat_template(self, conversation: Any, tools: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().apply_chat_template(conversation, _with_sorted_keys(tools), *args, **kwargs)


def has_kimi_tokenizer(files: ModelFiles) -> bool:
    """Return whether a checkpoint has the file of ranks, and names Moonshot's class to read it."""
    auto_map = (files.optional_json("tokenizer_config.json") or {}).get("auto_map") or {}
    class_names = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    is_moonshots = any(str(name).endswith(_MOONSHOT_CLASSES) for name in class_names or ())
    return is_moonshots and files.path(RANKS_FILE).exists()


def load_kimi_tokenizer(files: ModelFiles) -> KimiTokenizer:
    """Return a tokenizer that gives the ids of Moonshot's. Like that one, it puts no BOS token before a text."""
    config = files.optional_json("tokenizer_config.json")
    backend = _byte_pair_encoder(_read_ranks(files.path(RANKS_FILE)))
    _add_special_tokens(backend, config)
    named_tokens = {name: _content(config[name]) for name in _NAMED_TOKENS if config.get(name)}
    return KimiTokenizer(
        tokenizer_object=backend,
        chat_template=read_chat_template(files),
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        **named_tokens,
    )


def read_chat_template(files: ModelFiles) -> Any:
    """Return the chat template from its own file, or else from tokenizer_config.json, or else None."""
    path = files.path("chat_template.jinja")
    if path.exists():
        return path.read_text("utf-8")
    return (files.optional_json("tokenizer_config.json") or {}).get("chat_template")


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Return each token's rank, which is also its id.

    tiktoken's own reader keeps a copy of every file under its path, and would return that after the file has changed.
    """
    ranks = {}
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if not line:
            continue
        try:
            encoded_token, rank = line.split()
            ranks[base64.b64decode(encoded_token, validate=True)] = int(rank)
        except ValueError:
            raise InputError(f"line {number} of {path} is not a token in base64 followed by its rank") from None
    has_every_byte = all(bytes([byte]) in ranks for byte in range(256))
    if not has_every_byte or sorted(ranks.values()) != list(range(len(ranks))):
        raise InputError(f"{path} must have a token for every byte, and every rank from 0 to its last one once")
    return ranks


def _byte_pair_encoder(ranks: Mapping[bytes, int]) -> Tokenizer:
    """Return a tokenizer that merges as tiktoken does: first the two neighbours that make the token of lowest rank."""
    alphabet = bytes_to_unicode()
    vocabulary = {token.decode("latin-1").translate(alphabet): rank for token, rank in ranks.items()}
    merges = []
    for token in sorted(vocabulary, key=vocabulary.__getitem__):
        for cut in range(1, len(token)):
            left, right = token[:cut], token[cut:]
            if left in vocabulary and right in vocabulary:
                merges.append((left, right))

    # With `ignore_merges`, a word that is a token is taken whole, even if no merges lead to it.
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    split_words = pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split_words, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _add_special_tokens(tokenizer: Tokenizer, config: Mapping[str, Any]) -> None:
    """Add a token for each reserved id: the one that the config declares, or else a filler."""
    declared = {int(token_id): token for token_id, token in (config.get("added_tokens_decoder") or {}).items()}
    listed_as_special = {_content(token) for token in config.get("additional_special_tokens") or ()}
    first_id = tokenizer.get_vocab_size()
    tokens = []
    for token_id in range(first_id, first_id + _NUM_RESERVED_IDS):
        token = declared.get(token_id, {"content": f"<|reserved_token_{token_id}|>", "special": True})
        is_special = bool(token.get("special")) or token["content"] in listed_as_special
        tokens.append(AddedToken(token["content"], special=is_special, normalized=False))
    tokenizer.add_tokens(tokens)

    for token_id, token in declared.items():
        if tokenizer.token_to_id(token["content"]) != token_id:
            raise InputError(
                f"tokenizer_config.json gives {token['content']!r} the id {token_id}, "
                f"which does not fit the {first_id} tokens of {RANKS_FILE}"
            )


def _content(token: str | Mapping[str, Any]) -> str:
    """Return the text of a token, which a config gives alone or with its settings."""
    return token if isinstance(token, str) else token["content"]


def _with_sorted_keys(value: Any) -> Any:
    """Return a copy of a JSON value in which every object has its keys in alphabetical order."""
    if isinstance(value, dict):
        return {key: _with_sorted_keys(value[key]) for key in sorted(value)}
    if isinstance(value, list):
        return [_with_sorted_keys(item) for item in value]
    return value
