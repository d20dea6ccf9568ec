"""Verifies many models at tiny size, and finds out how each one runs.

The models are transformers' causal language models with their default configs, and the configs of published checkpoints
that the package `aiconfigurator-core` holds, if that is installed.
"""

import gc
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tritium.errors import InputError
from tritium.models.choice import ModelChoice, Refusal, choose_model
from tritium.models.fallback.transformers_model import quietly
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.files import reading
from tritium.models.loading.quantised.methods import MODELOPT_FILE
from tritium.perf.model_spec import ModelSpec
from tritium.perf.verify.recording import record_reference
from tritium.perf.verify.run import Verdict, verify
from tritium.plugins import load_plugins

Outcome = Literal["native", "plugin", "fallback", "refused", "DIFFERS"]

_MAX_WORKERS = 8  # each takes up to 4 GiB
_OUTCOME_BY_ORIGIN: dict[str, Outcome] = {"native": "native", "plugin": "plugin", "transformers": "fallback"}
# What a checkpoint has to fill in, where a model type's defaults describe no model that can be built.
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "gemma4": {"vision_config": {}},
    "glm4_moe": {"head_dim": 128},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
}


class Features(NamedTuple):
    """Which of the features that make a large model servable an architecture gets."""

    graphs: bool = False
    tensor_parallel: bool = False
    quantisation: bool = False


class SweepResult(NamedTuple):
    """How a model runs. `why` says why it is refused, or how it differs."""

    name: str  # an architecture, or a published checkpoint as "organisation/model"
    outcome: Outcome
    why: str = ""
    features: Features = Features()

    @property
    def is_published(self) -> bool:
        return "/" in self.name


def architectures() -> dict[str, str]:
    """Return each architecture's model type. If several types lead to it, that of its own config class is taken."""
    model_types: dict[str, str] = {}
    for model_type, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if name not in model_types or getattr(transformers, name).config_class.model_type == model_type:
            model_types[name] = model_type
    return dict(sorted(model_types.items()))


def published_configs() -> dict[str, Path]:
    """Return the config file of each published checkpoint, by its name. Without their package there are none."""
    package = find_spec("aiconfigurator_core")
    if package is None or package.origin is None:
        return {}
    paths = sorted(Path(package.origin).with_name("model_configs").glob("*_config.json"))
    paths = [path for path in paths if not path.name.endswith(MODELOPT_FILE)]
    return {path.name.removesuffix("_config.json").replace("--", "/"): path for path in paths}


def write_published(name: str, folder: Path) -> None:
    """Copy a published config into `folder`, with ModelOpt's file if it has one."""
    path = published_configs()[name]
    (folder / "config.json").write_bytes(path.read_bytes())
    modelopt_path = path.with_name(path.name.replace("config.json", MODELOPT_FILE))
    if modelopt_path.exists():
        (folder / MODELOPT_FILE).write_bytes(modelopt_path.read_bytes())


def sweep(names: Sequence[str], plugins: Sequence[str]) -> Iterator[SweepResult]:
    """Yield the result of each model. Tiny models gain nothing from threads, so each core gets a process."""
    num_workers = min(os.cpu_count() or 1, _MAX_WORKERS, len(names))
    with ProcessPoolExecutor(num_workers, get_context("spawn"), _start_worker, (plugins,)) as pool:
        yield from pool.map(sweep_one, names)


def sweep_one(name: str) -> SweepResult:
    """Verify one architecture or published checkpoint in a temporary folder. A refusal becomes its result."""
    with tempfile.TemporaryDirectory() as folder, quietly():
        try:
            if "/" in name:
                write_published(name, Path(folder))
            else:
                settings = _default_settings(architectures()[name]) | {"architectures": [name]}
                Path(folder, "config.json").write_text(json.dumps(settings))
            return _verify_config(name, folder)
        except InputError as error:
            why = error.reason if isinstance(error, Refusal) else str(error)
            return SweepResult(name, "refused", why.replace(folder, "it"))


def _start_worker(plugins: Sequence[str]) -> None:
    """Set up a worker process of the sweep."""
    torch.set_num_threads(1)
    load_plugins(plugins)
    gc.freeze()  # each model is followed by a garbage collection, which can then skip the libraries' objects


def _verify_config(name: str, folder: str) -> SweepResult:
    """Verify the model whose config is in `folder`. Raise InputError if it is refused."""
    options = {"model_path": folder, "device": "cpu"}
    checkpoint = Checkpoint(folder)
    choice = choose_model(checkpoint)
    if "/" in name and choice.family.capturable:
        ModelSpec(options)  # at full size and with its quantisation, on the meta device
    try:
        reference = record_reference(checkpoint, choice.task, tiny=True)
        difference = _first_difference(verify(choice, reference, options))
    except InputError as error:  # the model was accepted, so this is no refusal
        difference = f"it could not be verified: {error}"
    if difference:
        return SweepResult(name, "DIFFERS", difference)

    tiny_settings = reference.settings | {"architectures": [checkpoint.architecture]}
    features = Features() if "/" in name else _features(choice, tiny_settings)
    return SweepResult(name, _OUTCOME_BY_ORIGIN[choice.origin], features=features)


def _first_difference(verdict: Verdict) -> str:
    """Return what a failed verdict begins with, or nothing for one that passed."""
    if verdict.differences:
        first = verdict.differences[0]
        return f"{first.module}: {first.what}, {first.where} ({first.error})"
    return verdict.not_compared[0] if verdict.not_compared else ""


def _features(choice: ModelChoice, tiny_settings: dict[str, Any]) -> Features:
    """Return the features that a model gets. The fallback knows its own, and other models are built with each."""
    losses = choice.family.losses
    if choice.origin == "transformers":
        return Features(not losses.graphs, not losses.tensor_parallel, not losses.quantisation)

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(tiny_settings))

        def builds_with(**options: Any) -> bool:
            try:
                ModelSpec({"model_path": folder, "device": "cpu"} | options)
            except InputError:
                return False
            return True

        return Features(choice.family.capturable, builds_with(tp_size=2), builds_with(quantization="int8"))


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

    settings |= _COMPLETIONS.get(model_type, {})

    # Some defaults make an encoder.
    if "is_decoder" in settings:
        settings["is_decoder"] = True
    if "is_encoder_decoder" in settings:
        settings["is_encoder_decoder"] = False
    return settings
