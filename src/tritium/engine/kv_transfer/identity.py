"""The identity of an engine's KV pages: all that their contents depend on, besides what their keys cover.

Stored pages are named after its hash, the namespace. Its keys and values are therefore a stored format: changing one
makes every page that users have stored a miss.
"""

import inspect
import json
from collections.abc import Sequence
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_128

from tritium.engine.config.options import Options
from tritium.engine.worker.runner import Runner
from tritium.kernels.distributed.collectives import Ranks
from tritium.kernels.runtime.registry import dtype_name
from tritium.models.choice import ModelChoice
from tritium.models.layers.attention.mla import LATENT_NORM_EPS, LatentAttention
from tritium.models.layers.attention.standard import Cache
from tritium.models.layers.caches import Pools
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.kv_scales import has_kv_scales
from tritium.models.weights.formats.integer import IntegerPanels
from tritium.models.weights.formats.w8a8 import W8A8
from tritium.models.weights.rounding import INT4_ROUNDING
from tritium.models.weights.weight import Weight

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_IRRELEVANT_SETTINGS = {"_name_or_path", "transformers_version"}


def page_identity(options: Options, runner: Runner, sources: Sequence[ModelChoice | Checkpoint]) -> dict[str, Any]:
    """Return the identity of a runner's pages. `sources` has the model, and the drafter if that has weights."""
    device_type = runner.kernels.device.type
    checkpoints = []
    # Hashing the weights takes a while, and only pages that leave this engine need it.
    if options.disaggregation_mode or options.hicache_storage_backend or options.hicache_storage_url:
        checkpoints = [source.checkpoint if isinstance(source, ModelChoice) else source for source in sources]
    weights: list[Any]
    if options.load_format == "dummy":
        weights = [[device_type, options.random_seed or 0] for _ in checkpoints]
    else:
        weights = [hash_weights(checkpoint) for checkpoint in checkpoints]
    has_encoder = bool(runner.model.features)

    identity = {
        "weights": weights,
        "config": [digest(_describe_config(checkpoint, has_encoder)) for checkpoint in checkpoints],
        "model code": [_describe_code(source) for source in sources if isinstance(source, ModelChoice)],
        "dtype": dtype_name(runner.kernels.dtype),
        "page_size": runner.limits.page_size,
        # One model's groups can differ with the context length, which may leave a window no use.
        "cache groups": [[group, *_describe_pools(pools)] for group, pools in runner.kv_cache.layers],
        # Full attention is 0 here for a model file and False for the fallback, so the two do not share their pages.
        "windows": list(runner.limits.windows),
        "shard": _describe_shard(runner.kernels.ranks),
        "enable_deterministic_inference": options.enable_deterministic_inference and device_type,
        "enable_kv_canary": options.enable_kv_canary,
    }
    if runner.kernels.fp8_cache:  # other engines have no such key, and so keep their namespace
        identity["kv_cache_dtype"] = "fp8"
    if activation_dtype := _rounded_activations(runner, sources):
        identity["activation_dtype"] = activation_dtype
    return identity | _facts_since_version_1(runner)


def namespace(identity: dict[str, Any]) -> bytes:
    """Return the prefix of the names of stored pages with this identity."""
    return bytes.fromhex(digest(identity))


def peer_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Return the identity that the two sides of a disaggregated request must share.

    They must split heads and layers alike. How they split MLPs and experts changes only rounding, so it matters only
    with deterministic inference.
    """
    if identity["enable_deterministic_inference"]:
        return identity
    shard = identity["shard"]
    heads = shard[:2]
    layers = shard[2:4] or [0, 1]
    return identity | {"shard": heads + layers}


def peer_namespace(identity: dict[str, Any]) -> bytes:
    """Return the namespace of pages on their way to a disaggregated peer."""
    return namespace(peer_identity(identity))


def digest(value: Any) -> str:
    """Return the SHA-256 of a value's JSON, in hex."""
    return sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def hash_weights(checkpoint: Checkpoint) -> list[str]:
    """Return a hash of each of a checkpoint's weight files."""
    pickle = checkpoint.only_pickle()
    paths = [pickle] if pickle else checkpoint.weight_files()
    hashes = [_hash_file(path) for path in paths]
    checkpoint.files.require_unchanged()  # or the pages of the loaded weights would be named after other weights
    return hashes


def hash_tensor(tensor: Tensor) -> str:
    """Return a tensor's dtype and a hash of its values."""
    # On a copy, since a storage that numpy has seen can never be resized, as a trainer may do with its own.
    copy = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
    contents = copy.view(-1).view(torch.uint8).numpy()
    return f"{dtype_name(tensor.dtype)} {xxh3_128(contents.data).hexdigest()}"


def _hash_file(path: Path | str) -> str:
    with open(path, "rb") as file:
        return file_digest(file, xxh3_128).hexdigest()


def _rounded_activations(runner: Runner, sources: Sequence[ModelChoice | Checkpoint]) -> str | None:
    """Return the 8-bit type to which some product before a page rounds its inputs, or None if none does."""
    kernels = runner.kernels
    scheme = sources[0].checkpoint.scheme if sources and isinstance(sources[0], ModelChoice) else None
    if scheme and kernels.ranks.pipeline.size > 1:  # only the config tells of the other stages
        if kernels.fp8_activations and scheme.has_fp8_activations:
            return "fp8"
        if kernels.int8_activations and scheme.has_integer_weights:
            return "int8"
    formats = {type(module) for model in runner.models.all for module in model.modules()}
    if W8A8 in formats:
        return "fp8"
    return "int8" if IntegerPanels in formats else None


def _facts_since_version_1(runner: Runner) -> dict[str, Any]:
    """Return the settings that earlier releases ignored, so that the pages which those stored without them miss.

    An engine that has none of them gets no fact, and so keeps its namespace.
    """
    models = runner.models.all
    facts: dict[str, Any] = {}
    if any(has_kv_scales(model) for model in models):
        facts["k_scale and v_scale"] = True  # their values are among the weights
    weights = [weight for model in models for weight in model.modules() if isinstance(weight, Weight)]
    if any(weight.quantise_to and weight.quantise_to.kind == "int4" for weight in weights):
        facts["int4 rounding"] = INT4_ROUNDING
    latent_layers = [layer for model in models for layer in model.modules() if isinstance(layer, LatentAttention)]
    epsilons = {layer.kv_a_layernorm.eps for layer in latent_layers} - {LATENT_NORM_EPS}
    if epsilons:
        facts["latent norm epsilon"] = sorted(epsilons)
    return facts


def _describe_pools(pools: Pools) -> list[Any]:
    """Return the shape of one page in a layer's pools."""
    if isinstance(pools, Cache):
        return [*pools.keys.shape[2:]]
    return [[dtype_name(pool.dtype), *pool.shape[1:]] for pool in pools]


def _describe_shard(ranks: Ranks) -> list[int]:
    """Return which heads and layers a rank's pages hold. All replicas and attention groups have the same shards."""
    heads = [ranks.attention.rank, ranks.attention.size]
    if ranks.stage.size == ranks.pipeline.size == 1:
        return heads
    return [*heads, ranks.pipeline.rank, ranks.pipeline.size, ranks.stage.size, ranks.expert_blocks]


def _describe_config(checkpoint: Checkpoint, has_encoder: bool) -> list[Any]:
    """Return a checkpoint's config.json and, since they shape an encoder's input, its processors' settings."""
    settings = {name: value for name, value in checkpoint.settings.items() if name not in _IRRELEVANT_SETTINGS}
    if not has_encoder:
        return [settings]
    return [settings, *(checkpoint.optional_json(name) for name in _PROCESSOR_FILES)]


def _describe_code(choice: ModelChoice) -> list[str]:
    """Return hashes of a plugin's or a checkpoint's own code.

    tritium's and transformers' code need none, since they compute the same in any release.
    """
    if choice.origin == "plugin":
        return [choice.family.__name__, _hash_file(inspect.getfile(choice.family))]
    if not choice.checkpoint.runs_code:
        return []
    return [_hash_file(path) for path in sorted(choice.checkpoint.folder.glob("*.py"))]
