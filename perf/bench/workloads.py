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
PICTURE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_FILE_OUTPUT_TOKENS = 128
_WORDS = (
    "the of and to in is for on with as by at from that this it was are be have city river market engine paper school "
    "water light people history season number company music answer question system world small large early often"
)


class Workload(NamedTuple):
    """Requests that ignore the end-of-sequence token, so that every run does the same work."""

    name: str
    lines: list[Line]  # each has max_new_tokens
    temperature: float = 0.0
    favoured: int = 0  # if not 0, a logit bias keeps the output to so many tokens


Ids = Callable[[int], list[int]]
Requests = list[tuple[list[int], int]]


def _shared_prefix(ids: Ids, rng: random.Random) -> Requests:
    prefix = ids(512)
    return [(prefix + ids(32), 32) for _ in range(32)]


_BUILT_IN: dict[str, Callable[[Ids, random.Random], Requests]] = {
    "single": lambda ids, rng: [(ids(128), 128)],
    "short": lambda ids, rng: [(ids(32), 128)],
    "batch": lambda ids, rng: [(ids(rng.randint(32, 256)), rng.randint(32, 128)) for _ in range(32)],
    "batch64": lambda ids, rng: [(ids(128), 128) for _ in range(64)],
    "prefix": _shared_prefix,
    "wide": lambda ids, rng: [(ids(16), 512) for _ in range(256)],
    "offline": lambda ids, rng: [(ids(rng.randint(100, 1024)), rng.randint(100, 1024)) for _ in range(256)],
}


_FUNCTIONS = '''def read_scores(path):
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
# Requests in plain words, and the length of their answers. How well drafts are accepted depends on the text.
_ASKED = {
    "edit": (
        f"```python\n{_FUNCTIONS}```\n\nRewrite this code with the variable `data` renamed to `scores` everywhere.",
        192,
    ),
    "prose": ("Write a long essay on how rivers have shaped the growth of cities.", 192),
}
# Random weights give logits of unit variance. Under this much of the same noise, four guesses give 3 tokens a step.
_GUESSABLE_TEMPERATURE = 2.9


def _sentences() -> list[Line]:
    """Queries and passages of 4 to 120 common words."""
    rng, words = random.Random(0), _WORDS.split()
    texts = (" ".join(rng.choices(words, k=round(4 * 30 ** rng.random()))) + "." for _ in range(512))
    return [Line("workload sentences", {"prompt": text}, 1) for text in texts]


_NAMES = [*_BUILT_IN, *_ASKED, "guessable", "sentences", "pictures", "restore", "adapters"]


def load_workload(name: str, vocab_size: int) -> Workload:
    if name == "sentences":
        return Workload(name, _sentences())
    if name in _ASKED:
        text, count = _ASKED[name]
        return Workload(name, [Line(f"workload {name}", {"messages": [{"role": "user", "content": text}]}, count)])
    if name == "guessable":
        return load_workload("single", vocab_size)._replace(name=name, temperature=_GUESSABLE_TEMPERATURE, favoured=256)
    if name in ("pictures", "restore", "adapters"):
        raise InputError(f"only `bench engine` runs the workload {name}")
    if name in _BUILT_IN:
        rng, high = random.Random(0), min(vocab_size, 10000)
        requests = _BUILT_IN[name](lambda count: [rng.randrange(10, high) for _ in range(count)], rng)
        lines = [Line(f"workload {name}", {"input_ids": ids}, most) for ids, most in requests]
        return Workload(name, lines, 0.6 if name == "offline" else 0.0)
    if not Path(name).exists():
        raise InputError(f"{unknown_name('workload', name, _NAMES)} (or name a file of prompts)")
    lines = read_prompts(Path(name))
    filled = (
        line._replace(max_new_tokens=_FILE_OUTPUT_TOKENS) if line.max_new_tokens is None else line for line in lines
    )
    return Workload(Path(name).stem, list(filled))


def load_workloads(names: Sequence[str], vocab_size: int) -> list[Workload]:
    workloads = [load_workload(name, vocab_size) for name in dict.fromkeys(names)]
    if len({each.name for each in workloads}) < len(workloads):
        raise InputError(f"a workload's metrics are named after its file, so {', '.join(names)} need different names")
    return workloads


def describe(model: str, requests: Requests, *more: Any) -> dict[str, Any]:
    """What two runs must have in common to be compared."""
    return {
        "model": model,
        "requests": len(requests),
        "prompt_tokens": sum(len(ids) for ids, _ in requests),
        "output_tokens": sum(count for _, count in requests),
        "digest": sha256(json.dumps([requests, *more]).encode()).hexdigest(),
    }


def shipped_models() -> dict[str, dict[str, Any]]:
    """The options for each shipped config, with random weights."""
    folders = (files("tritium") / "perf" / "configs").iterdir()
    return {folder.name: {"model_path": str(folder), "load_format": "dummy"} for folder in folders}


def with_model(options: dict[str, Any], default: str = DEFAULT_MODEL) -> dict[str, Any]:
    """The options with a model. A shipped config's name stands for it, unless a model's folder has that name."""
    model = options.get("model_path") or default
    shipped = None if Path(model, "config.json").exists() else shipped_models().get(model)
    return options | (shipped or {"model_path": model})
