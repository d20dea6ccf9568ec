"""Tokenizer files in the form in which Moonshot publishes them, with a small vocabulary."""

import base64
import json
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import bytes_to_unicode

TEXT = (
    "月之暗面发布了Kimi K2模型。它有1000000个tokens的context\uff01你好World\uff0c世界HELLO's々\u3007一二三\n\n"
    "I'M sure they'll parseHTTPResponse's naïve e\u0301tude, カタカナとひらがな漢字 한국어 Привет 🙂👍🏽\r\n"
    "def f(x):\n\treturn {'a': x**2,  \"b\": [12345, 6.78]}   # 注释comment\n    \n  aaaaaaa\u00a0\u3000 end  "
)
NUM_RANKS = 512
SPECIAL = "[BOS] [EOS] <|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|> <|media_begin|>"
SPECIAL += " <|media_content|> <|media_end|> <|media_pad|>"
ORDINARY = "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|>"
ORDINARY += " <|tool_call_end|>"
# As in the published files, some ids between them have no name.
IDS = {token: NUM_RANKS + 2 * index for index, token in enumerate([*SPECIAL.split(), *ORDINARY.split()])}
IMAGE = "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>"
TEMPLATE = (
    "{% if tools %}<|im_system|>{{ tools | tojson }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_user|>{{ m.role }}<|im_middle|>"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content or [] %}"
    "{% if p.type == 'image' %}" + IMAGE + "{% else %}{{ p.text }}{% endif %}{% endfor %}{% endif %}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}<|tool_call_begin|>{{ call.id }}"
    "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}<|im_assistant|>assistant<|im_middle|>"
)


@cache
def ranks():
    """Tokens that were learned without splitting words, so that a wrong split gives other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=NUM_RANKS, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([TEXT[start : start + 5] for start in range(len(TEXT))], trainer)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    return {bytes(map(byte_of.get, token)): rank for token, rank in tokenizer.get_vocab().items()}


def save_kimi_tokenizer(folder):
    for name in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja":
        Path(folder, name).unlink(missing_ok=True)
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks().items()]
    Path(folder, "tiktoken.model").write_bytes(b"".join(lines))
    config = {
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "added_tokens_decoder": {IDS[token]: {"content": token, "special": token in SPECIAL.split()} for token in IDS},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
    Path(folder, "chat_template.jinja").write_text(TEMPLATE)
