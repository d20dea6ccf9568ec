"""An engine without a model: the real scheduler and messages, over a runner that samples from a script.

The tokenizer is a byte-level one with made-up words, and the chat template has `<think>` and `<tool_call>`.
"""

import json
import string
from collections.abc import Sequence
from itertools import islice, product
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tritium.batch.cache.pages import PageAllocator
from tritium.batch.limits import Limits
from tritium.batch.lowering import Lowering
from tritium.batch.request import Plan
from tritium.batch.tables import Shape
from tritium.compiler.streams import Stream
from tritium.engine.api import Engine
from tritium.engine.builder import build_core
from tritium.engine.config.options import Options
from tritium.engine.config.resolve import open_model
from tritium.engine.core.thread import CoreThread
from tritium.engine.frontend.model_facts import ModelFacts
from tritium.engine.replica_workers import LocalWorker, ReplicaWorker
from tritium.engine.worker.interface import Result, StepRunner
from tritium.kernels.runtime.dispatch import Kernels

NUM_WORDS = 32000
_FIRST_WORD_ID = 256  # after the bytes
_SPACE = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}"  # as a byte-level vocabulary spells it
_NEWLINE = "\N{LATIN CAPITAL LETTER C WITH DOT ABOVE}"
# The tokens that a parser must look at more closely, by their rank among the words. They are 4% of a reply.
_MARKS = {2: f".{_NEWLINE}{_NEWLINE}", 9: f"{_SPACE}a<b"}
_HIDDEN_SIZE = 64
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}<tool_call>\n"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_checkpoint(folder: Path, max_len: int) -> None:
    """Write a config and a tokenizer, which are all that a frontend reads."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = islice(product(string.ascii_lowercase, repeat=4), NUM_WORDS)
    names = alphabet + [_SPACE + "".join(word) for word in words]
    for rank, name in _MARKS.items():
        names[_FIRST_WORD_ID + rank] = name
    backend = Tokenizer(models.BPE({name: token_id for token_id, name in enumerate(names)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=_TEMPLATE)
    tokenizer.save_pretrained(folder)

    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": _HIDDEN_SIZE,
        "num_hidden_layers": 1,
        "vocab_size": len(tokenizer),
        "max_position_embeddings": max_len,
        "eos_token_id": tokenizer.eos_token_id,
    }
    (folder / "config.json").write_text(json.dumps(config))


def random_words(num_streams: int, num_tokens: int) -> np.ndarray:
    """Return the ids [streams, tokens] of words whose frequencies follow Zipf's law, as those of a language do."""
    weights = 1 / np.arange(1, NUM_WORDS + 1)
    ranks = np.random.default_rng(0).choice(NUM_WORDS, (num_streams, num_tokens), p=weights / weights.sum())
    return (_FIRST_WORD_ID + ranks).astype(np.int32)


class ScriptedRunner:
    """A `StepRunner` that packs each step as a real one does, runs nothing, and samples what `script` says.

    `script` [rows, tokens] has the output of the request in each of the scheduler's rows.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.kernels = Kernels(torch.device("cpu"), torch.float32, "torch")
        self.models = SimpleNamespace(speculation=None)
        self.model = None
        self.stream = Stream()
        self.script = np.zeros((limits.rows, limits.max_len), np.int32)
        self._lowering = Lowering(limits, self.kernels, [])
        self._packet = self._lowering.packet.numpy()
        self._prompt_lens = np.zeros(limits.rows, np.int64)

    def launch(self, plan: Plan, allocators: Sequence[PageAllocator]) -> Result:
        self._lowering.pack(plan, self._packet)
        for admission in plan.admissions:
            self._prompt_lens[admission.row] = admission.request.prompt_len
        return Result(plan, Shape(plan.tokens, len(plan.rows), uniform=False), self.stream.record())

    def finish(self, result: Result) -> None:
        rows = result.plan.rows
        positions = result.plan.seq_lens - self._prompt_lens[rows]
        result.sampled = torch.from_numpy(self.script[rows, positions])
        result.landed = self.stream.record()


class ScriptedCore:
    """An engine over a `ScriptedRunner`, with room for every row to reach the context's length."""

    def __init__(self, options: Options) -> None:
        choice = open_model(options)
        config: Any = choice.config
        rows = options.max_running_requests
        max_len = config.max_position_embeddings
        # All prompts fit in one step, so that every stream gets its first token at once.
        limits = Limits(rows, max_len, rows * 512, options.page_size, config.vocab_size)
        self.runner = ScriptedRunner(limits)
        worker = ReplicaWorker(cast(StepRunner, self.runner), [rows * limits.row_pages])
        self.thread = CoreThread(lambda: build_core(options, _ScriptedWorker(worker)))
        facts = ModelFacts("generate", config.vocab_size, max_len, _HIDDEN_SIZE)
        self.engine = Engine.over_core(self.thread, options, choice, facts)


class _ScriptedWorker(LocalWorker):
    def stats(self) -> dict[str, Any]:
        return {}
