"""Every causal language model of the installed transformers, at tiny size: how it runs, and whether rightly."""

import gc
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Literal, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tritium.errors import InputError
from tritium.models.choice import Refusal, choose_model
from tritium.models.fallback.transformers_model import quietly
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.perf.verify.reference import record_reference
from tritium.perf.verify.run import verify
from tritium.plugins import load_plugins

_MOST_WORKERS = 8  # each takes up to 4 GiB
Outcome = Literal["native", "plugin", "fallback", "refused", "DIFFERS"]


class Swept(NamedTuple):
    architecture: str
    outcome: Outcome
    why: str = ""


def architectures() -> dict[str, str]:
    """Each one's model type: that of its own config class, if several lead to it."""
    found: dict[str, str] = {}
    for kind, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if name not in found or getattr(transformers, name).config_class.model_type == kind:
            found[name] = kind
    return dict(sorted(found.items()))


def sweep(names: dict[str, str], plugins: Sequence[str]) -> Iterator[Swept]:
    """Tiny models gain nothing from threads, so each core gets a process."""
    workers = min(os.cpu_count() or 1, _MOST_WORKERS, len(names))
    with ProcessPoolExecutor(workers, get_context("spawn"), _start_worker, (plugins,)) as pool:
        yield from pool.map(_sweep_one, names, names.values())


def _start_worker(plugins: Sequence[str]) -> None:
    torch.set_num_threads(1)
    load_plugins(plugins)
    gc.freeze()  # each model is followed by a search for garbage


def _sweep_one(architecture: str, model_type: str) -> Swept:
    with tempfile.TemporaryDirectory() as folder, quietly():
        try:
            return _try(architecture, model_type, Path(folder))
        except InputError as error:
            why = error.reason if isinstance(error, Refusal) else str(error)
            return Swept(architecture, "refused", why.replace(folder, "."))


def _try(architecture: str, model_type: str, folder: Path) -> Swept:
    with reading("its default config"):
        settings = transformers.CONFIG_MAPPING[model_type]().to_dict()
    # Some defaults are left for a checkpoint to give, and some make an encoder.
    heads = settings.get("num_attention_heads") or 1
    usual = {"head_dim": (settings.get("hidden_size") or 0) // heads, "num_key_value_heads": heads}
    usual |= {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1}
    settings |= {name: value for name, value in usual.items() if settings.get(name, 0) is None}
    settings |= {
        name: value for name, value in (("is_decoder", True), ("is_encoder_decoder", False)) if name in settings
    }
    (folder / "config.json").write_text(json.dumps(settings | {"architectures": [architecture]}))
    choice = choose_model(checkpoint := Checkpoint(str(folder)))
    try:
        reference = record_reference(checkpoint, choice.task, tiny=True)
        verdict = verify(choice, reference, {"model_path": folder, "device": "cpu"})
    except InputError as error:  # it was accepted, so this is no refusal
        return Swept(architecture, "DIFFERS", f"it could not be verified: {error}")
    if not verdict.passed:
        problems = [f"{each.module}: {each.what}, {each.where} ({each.error})" for each in verdict.differences]
        return Swept(architecture, "DIFFERS", [*problems, *verdict.not_compared][0])
    return Swept(architecture, "fallback" if choice.origin == "transformers" else choice.origin)  # type: ignore[arg-type]


def as_markdown(swept: list[Swept]) -> str:
    counts = ", ".join(
        f"{count} {outcome}" for outcome, count in sorted(Counter(each.outcome for each in swept).items())
    )
    groups: dict[tuple[str, str], list[str]] = {}
    for each in swept:
        # What a library says after our words differs between its versions.
        why = re.sub(r"( \(|: ).*", "", each.why) if each.outcome == "refused" else each.why
        groups.setdefault((each.outcome, why), []).append(f"`{each.architecture}`")
    order = ["DIFFERS", "native", "plugin", "fallback", "refused"]
    rows = [
        f"| {outcome} | {why.replace('|', '/')} | {', '.join(names)} |"
        for (outcome, why), names in sorted(groups.items(), key=lambda item: (order.index(item[0][0]), -len(item[1])))
    ]
    return "\n".join(
        [
            "# Model architectures",
            "",
            f"Every causal language model of transformers {transformers.__version__}: {counts}.",
            "",
            "To see how one checkpoint runs, ask:",
            "",
            "```sh",
            "tritium models HuggingFaceTB/SmolLM2-135M-Instruct",
            "```",
            "",
            "A *native* architecture has a model file in tritium. A *fallback* one runs through transformers' code, on",
            "tritium's paged attention. A *refused* one does not run until it is ported.",
            "",
            "| Runs | Why not | Architectures |",
            "| --- | --- | --- |",
            *rows,
            "",
            "## Limits",
            "",
            "Each architecture that runs passed `tritium verify --tiny` with its default config. A checkpoint with",
            "other settings may fare differently.",
            "",
            "`tritium models --sweep --output FILE` writes this page.",
            "",
        ]
    )
