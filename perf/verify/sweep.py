"""Verifies every causal language model of the installed transformers at tiny size, and lists how each one runs."""

import gc
import json
import os
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tritium.errors import InputError
from tritium.models.choice import Refusal, choose_model
from tritium.models.fallback.transformers_model import quietly
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.perf.verify.recording import record_reference
from tritium.perf.verify.run import verify
from tritium.plugins import load_plugins

Outcome = Literal["native", "plugin", "fallback", "refused", "DIFFERS"]

_MAX_WORKERS = 8  # each takes up to 4 GiB
_TABLE_ORDER: tuple[Outcome, ...] = ("DIFFERS", "native", "plugin", "fallback", "refused")
_OUTCOME_BY_ORIGIN: dict[str, Outcome] = {"native": "native", "plugin": "plugin", "transformers": "fallback"}


class SweepResult(NamedTuple):
    """How an architecture runs. `why` says why it is refused, or how it differs."""

    architecture: str
    outcome: Outcome
    why: str = ""


def architectures() -> dict[str, str]:
    """Return each architecture's model type. If several types lead to it, that of its own config class is taken."""
    model_types: dict[str, str] = {}
    for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if name not in model_types or getattr(transformers, name).config_class.model_type == model_type:
            model_types[name] = model_type
    return dict(sorted(model_types.items()))


def sweep(model_types: dict[str, str], plugins: Sequence[str]) -> Iterator[SweepResult]:
    """Yield the result of each architecture. Tiny models gain nothing from threads, so each core gets a process."""
    num_workers = min(os.cpu_count() or 1, _MAX_WORKERS, len(model_types))
    with ProcessPoolExecutor(num_workers, get_context("spawn"), _start_worker, (plugins,)) as pool:
        yield from pool.map(_sweep_one, model_types.keys(), model_types.values())


def as_markdown(results: list[SweepResult]) -> str:
    """Return the page docs/architectures.md, which has a row for each outcome and reason."""
    outcome_counts = Counter(result.outcome for result in results)
    summary = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcome_counts.items()))
    lines = [
        "# Model architectures",
        "",
        f"Every causal language model of transformers {transformers.__version__}: {summary}.",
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
    ]
    for outcome in _TABLE_ORDER:
        lines += _table_rows([result for result in results if result.outcome == outcome], outcome)
    lines += [
        "",
        "## Limits",
        "",
        "Each architecture that runs passed `tritium verify --tiny` with its default config. A checkpoint with",
        "other settings may fare differently.",
        "",
        "`tritium models --sweep --output FILE` writes this page.",
    ]
    return "\n".join(lines) + "\n"


def _table_rows(results: list[SweepResult], outcome: Outcome) -> list[str]:
    """Return a row for each reason that the results of one outcome give, the commonest first."""
    names_by_reason = defaultdict(list)
    for result in results:
        reason = result.why
        if outcome == "refused":
            # What a library says after tritium's own words differs between its versions.
            reason = re.sub(r"( \(|: ).*", "", reason)
        names_by_reason[reason].append(f"`{result.architecture}`")

    rows = []
    for reason in sorted(names_by_reason, key=lambda reason: -len(names_by_reason[reason])):
        rows.append(f"| {outcome} | {reason.replace('|', '/')} | {', '.join(names_by_reason[reason])} |")
    return rows


def _start_worker(plugins: Sequence[str]) -> None:
    """Set up a worker process of the sweep."""
    torch.set_num_threads(1)
    load_plugins(plugins)
    gc.freeze()  # each model is followed by a garbage collection, which can then skip the libraries' objects


def _sweep_one(architecture: str, model_type: str) -> SweepResult:
    """Verify one architecture in a temporary folder. A refusal becomes its result."""
    with tempfile.TemporaryDirectory() as folder, quietly():
        try:
            return _verify_default_config(architecture, model_type, Path(folder))
        except InputError as error:
            why = error.reason if isinstance(error, Refusal) else str(error)
            return SweepResult(architecture, "refused", why.replace(folder, "."))


def _verify_default_config(architecture: str, model_type: str, folder: Path) -> SweepResult:
    """Write the architecture's default config to `folder`, and verify it. Raise InputError if it is refused."""
    settings = _default_settings(model_type) | {"architectures": [architecture]}
    (folder / "config.json").write_text(json.dumps(settings))
    checkpoint = Checkpoint(str(folder))
    choice = choose_model(checkpoint)
    try:
        reference = record_reference(checkpoint, choice.task, tiny=True)
        verdict = verify(choice, reference, {"model_path": folder, "device": "cpu"})
    except InputError as error:  # the model was accepted, so this is no refusal
        return SweepResult(architecture, "DIFFERS", f"it could not be verified: {error}")

    if verdict.differences:
        first = verdict.differences[0]
        return SweepResult(architecture, "DIFFERS", f"{first.module}: {first.what}, {first.where} ({first.error})")
    if verdict.not_compared:
        return SweepResult(architecture, "DIFFERS", verdict.not_compared[0])
    return SweepResult(architecture, _OUTCOME_BY_ORIGIN[choice.origin])


def _default_settings(model_type: str) -> dict[str, Any]:
    """Return a model type's default config, completed so that it describes a decoder that can be built."""
    with reading("its default config"):
        settings: dict[str, Any] = transformers.CONFIG_MAPPING[model_type]().to_dict()

    # Some defaults are None, for a checkpoint to fill in.
    num_heads = settings.get("num_attention_heads") or 1
    usual_values = {
        "head_dim": (settings.get("hidden_size") or 0) // num_heads,
        "num_key_value_heads": num_heads,
        "num_experts_per_tok": 2,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
    }
    for name, value in usual_values.items():
        if name in settings and settings[name] is None:
            settings[name] = value

    # Some defaults make an encoder.
    if "is_decoder" in settings:
        settings["is_decoder"] = True
    if "is_encoder_decoder" in settings:
        settings["is_encoder_decoder"] = False
    return settings
