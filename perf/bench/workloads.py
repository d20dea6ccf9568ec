"""The work that benchmarks time: built-in workloads of random tokens, or a file of prompts."""

import json
import random
from collections.abc import Callable, Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from tritium.errors import InputError, unknown_name
from tritium.perf.prompt_files import Line, read_prompts

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_IMAGE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_DEFAULT_OUTPUT_LEN = 128  # for a request in a file that gives none
_COMMON_WORDS = (
    "the of and to in is for on with as by at from that this it was are be have city river market engine paper school "
    "water light people history season number company music answer question system world small large early often"
)


class Workload(NamedTuple):
    """Requests that ignore the end-of-sequence token, so that every run does the same work."""

    name: str
    lines: list[Line]  # each has max_new_tokens
    temperature: float = 0.0
    num_allowed_tokens: int = 0  # if not 0, a logit bias keeps the output to the first so many token ids


Requests = list[tuple[list[int], int]]  # each request's prompt ids and output length
_RandomIds = Callable[[int], list[int]]


def _shared_prefix(ids: _RandomIds, rng: random.Random) -> Requests:
    prefix = ids(512)
    return [(prefix + ids(32), 32) for _ in range(32)]


# Each makes its requests from a function that returns that many random token ids, and a random generator.
_RANDOM_WORKLOADS: dict[str, Callable[[_RandomIds, random.Random], Requests]] = {
    "single": lambda ids, rng: [(ids(128), 128)],
    "short": lambda ids, rng: [(ids(32), 128)],
    "batch": lambda ids, rng: [(ids(rng.randint(32, 256)), rng.randint(32, 128)) for _ in range(32)],
    "batch64": lambda ids, rng: [(ids(128), 128) for _ in range(64)],
    "prefix": _shared_prefix,
    "wide": lambda ids, rng: [(ids(16), 512) for _ in range(256)],
    "offline": lambda ids, rng: [(ids(rng.randint(100, 1024)), rng.randint(100, 1024)) for _ in range(256)],
}


_CODE_TO_EDIT = '''def read_scores(path):
    """Read one name and one score from each line of a file."""
    data = {}
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, score = line.strip().split(",")
            data[name] = float(score)
    return data


def best_students(data, count=3):
    """The names with the highest scores, best first."""
    ranked = sorted(data, key=data.get, reverse=True)
    return ranked[:count]


def print_report(data):
    """Print the average score and the best students."""
    average = sum(data.values()) / len(data)
    print(f"The average of {len(data)} scores is {average:.1f}")
    for place, name in enumerate(best_students(data), start=1):
        print(f"{place}. {name} with {data[name]:.1f} points")
'''
# Chat requests, with the length of their answers. How many draft tokens are accepted depends on the text.
_CHAT_WORKLOADS = {
    "edit": (
        f"```python\n{_CODE_TO_EDIT}```\n\nRewrite this code with the variable `data` renamed to `scores` everywhere.",
        192,
    ),
    "prose": ("Write a long essay on how rivers have shaped the growth of cities.", 192),
}
# Random weights give logits of unit variance. At this temperature, with the same sampling noise in the drafter and
# the target, four draft tokens give 3 tokens a step.
_GUESSABLE_TEMPERATURE = 2.9
# These have code of their own in `bench engine`.
_ENGINE_ONLY_NAMES = ("pictures", "restore", "adapters")
_NAMES = [*_RANDOM_WORKLOADS, *_CHAT_WORKLOADS, "guessable", "sentences", *_ENGINE_ONLY_NAMES]


def load_workload(name: str, vocab_size: int) -> Workload:
    """Return the built-in workload of this name, or else the one in the prompt file at this path."""
    if name == "sentences":
        return Workload(name, _sentences())
    if name in _CHAT_WORKLOADS:
        text, output_len = _CHAT_WORKLOADS[name]
        messages = [{"role": "user", "content": text}]
        return Workload(name, [Line(f"workload {name}", {"messages": messages}, output_len)])
    if name == "guessable":
        return Workload(name, _random_workload("single", vocab_size).lines, _GUESSABLE_TEMPERATURE, 256)
    if name in _ENGINE_ONLY_NAMES:
        raise InputError(f"only `bench engine` runs the workload {name}")
    if name in _RANDOM_WORKLOADS:
        return _random_workload(name, vocab_size)
    if not Path(name).exists():
        raise InputError(f"{unknown_name('workload', name, _NAMES)} (or name a file of prompts)")
    return _file_workload(Path(name))


def load_workloads(names: Sequence[str], vocab_size: int) -> list[Workload]:
    """Load each of the named workloads once."""
    workloads = [load_workload(name, vocab_size) for name in dict.fromkeys(names)]
    if len({workload.name for workload in workloads}) < len(workloads):
        raise InputError(f"a workload's metrics are named after its file, so {', '.join(names)} need different names")
    return workloads


def _random_workload(name: str, vocab_size: int) -> Workload:
    rng = random.Random(0)
    id_limit = min(vocab_size, 10000)

    def random_ids(length: int) -> list[int]:
        return [rng.randrange(10, id_limit) for _ in range(length)]

    requests = _RANDOM_WORKLOADS[name](random_ids, rng)
    lines = [Line(f"workload {name}", {"input_ids": prompt_ids}, output_len) for prompt_ids, output_len in requests]
    return Workload(name, lines, temperature=0.6 if name == "offline" else 0.0)


def _file_workload(path: Path) -> Workload:
    lines = []
    for line in read_prompts(path):
        if line.max_new_tokens is None:
            line = line._replace(max_new_tokens=_DEFAULT_OUTPUT_LEN)
        lines.append(line)
    return Workload(path.stem, lines)


def _sentences() -> list[Line]:
    """Return 512 queries and passages of 4 to 120 common words, for a model that encodes."""
    rng = random.Random(0)
    words = _COMMON_WORDS.split()
    lines = []
    for _ in range(512):
        num_words = round(4 * 30 ** rng.random())
        text = " ".join(rng.choices(words, k=num_words)) + "."
        lines.append(Line("workload sentences", {"prompt": text}, 1))
    return lines


def describe(model: str, requests: Requests, *settings: Any) -> dict[str, Any]:
    """Return what two runs must have in common to be compared. `settings` only go into the digest."""
    return {
        "model": model,
        "requests": len(requests),
        "prompt_tokens": sum(len(prompt_ids) for prompt_ids, _ in requests),
        "output_tokens": sum(output_len for _, output_len in requests),
        "digest": sha256(json.dumps([requests, *settings]).encode()).hexdigest(),
    }


def shipped_models() -> dict[str, dict[str, Any]]:
    """Return the engine options for each config that ships with the package, with random weights."""
    folders = (files("tritium") / "perf" / "configs").iterdir()
    return {folder.name: {"model_path": str(folder), "load_format": "dummy"} for folder in folders}


def with_model(options: dict[str, Any], default: str = DEFAULT_MODEL) -> dict[str, Any]:
    """Return the options with a `model_path` that an engine can open.

    The name of a shipped config stands for that config, unless a model's folder has the same name.
    """
    model = options.get("model_path") or default
    shipped_options = None if Path(model, "config.json").exists() else shipped_models().get(model)
    return options | (shipped_options or {"model_path": model})
