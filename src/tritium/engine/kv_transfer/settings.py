"""From the options to the tiers' sizes, their storage, and the namespace of an engine's pages."""

import inspect
import json
import os
import re
from collections.abc import Sequence
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tritium.batch.cache.tiers.storage import FileStorage, RedisStorage, Storage
from tritium.engine.config.layout import Layout
from tritium.engine.config.options import Options, without_password
from tritium.engine.worker.runner import Runner
from tritium.errors import InputError
from tritium.kernels.distributed.collectives import Ranks
from tritium.kernels.runtime.registry import dtype_name
from tritium.models.choice import Choice
from tritium.models.layers.attention import Cache
from tritium.models.layers.caches import Pools
from tritium.models.layers.mla import LATENT_NORM_EPS, LatentAttention
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.loading.kv_scales import has_kv_scales

_GB = 10**9
_HOST_SHARE = 0.5  # of the machine's memory, unless a size is asked for
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"
_REDIS_URL, _ADDRESS = re.compile(r"(rediss?|unix)://"), re.compile(r"[\w.\[\]:-]+:\d+")
_INERT_SETTINGS = {"_name_or_path", "transformers_version"}


def check_tiers(options: Options, choice: Choice) -> None:
    """Refuse what cannot work before the weights load."""
    open_storage(options)


def open_storage(options: Options) -> Storage | None:
    url, size = options.hicache_storage_url, int(options.hicache_storage_size * _GB)
    if url is None and not options.hicache_storage_backend:
        return None
    is_url = url is not None and "://" in url
    if url is not None and not (_REDIS_URL.match(url) if is_url else url and not _ADDRESS.fullmatch(url)):
        wanted = "a folder's path, or a URL that begins with redis://, rediss:// or unix://"
        raise InputError(f"hicache_storage_url must be {wanted}, got {without_password(url)!r}")
    is_redis = options.hicache_storage_backend == "redis" or (is_url and not options.hicache_storage_backend)
    if url and is_url != is_redis:
        wanted = "a URL such as redis://127.0.0.1:6379" if is_redis else "a folder"
        raise InputError(f"hicache_storage_url must be {wanted} for this backend, got {without_password(url)!r}")
    if is_redis and not url:
        raise InputError("hicache_storage_backend=redis needs hicache_storage_url, such as redis://127.0.0.1:6379")
    url = url or str(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tritium", "kv"))
    try:
        return RedisStorage(url, size) if is_redis else FileStorage(Path(url).expanduser().absolute(), size)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        doing = "use the Redis server" if is_redis else "write the folder"
        raise InputError(f"hicache_storage_url: cannot {doing} {without_password(url)}: {error}") from None


def host_pages(options: Options, device_pages: Sequence[int], page_bytes: Sequence[int]) -> list[int]:
    """For each cache group, in the proportions that the device has."""
    device_bytes = sum(count * size for count, size in zip(device_pages, page_bytes, strict=True))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // Layout.of(options).ranks_on_a_machine
    if options.hicache_storage_size * _GB < sum(page_bytes):
        raise InputError(f"hicache_storage_size leaves no room for a page of {sum(page_bytes)} bytes")
    if options.hicache_size:
        name, size = "hicache_size", options.hicache_size * _GB
    elif options.hicache_ratio:
        name, size = "hicache_ratio", options.hicache_ratio * device_bytes
    else:
        name, size = "hicache_size", min((1 + options.enable_hierarchical_cache) * device_bytes, _HOST_SHARE * memory)
    if size > memory:
        raise InputError(
            f"{name} asks for {size / _GB:.1f} GB, and the machine has {memory / _GB:.1f} GB of memory for it"
        )
    if not all(pages := [int(count * size / device_bytes) for count in device_pages]):
        raise InputError(f"{name} leaves no room for a page of {sum(page_bytes)} bytes")
    return pages


def identity(options: Options, runner: Runner, sources: Sequence[Choice | Checkpoint]) -> dict[str, Any]:
    """All that a page's contents depend on, besides what its key covers. Stored pages are named after it."""
    device, is_dummy = runner.kernels.device.type, options.load_format == "dummy"
    is_shared = options.disaggregation_mode or options.hicache_storage_backend or options.hicache_storage_url
    checkpoints = [each.checkpoint if isinstance(each, Choice) else each for each in sources if is_shared]
    return {
        "weights": [[device, options.random_seed or 0] if is_dummy else hash_weights(each) for each in checkpoints],
        "config": [digest(_settings(each, bool(runner.model.features))) for each in checkpoints],
        "model code": [_code(each) for each in sources if isinstance(each, Choice)],
        "dtype": dtype_name(runner.kernels.dtype),
        "page_size": runner.limits.page_size,
        # One model's groups can differ with the context length, which may leave a window no use.
        "cache groups": [[group, *_form(cache)] for group, cache in runner.kv_cache.layers],
        "windows": list(runner.limits.windows),
        "shard": _shard(runner.kernels.ranks),
        "enable_deterministic_inference": options.enable_deterministic_inference and device,
        "enable_kv_canary": options.enable_kv_canary,
        **({"kv_cache_dtype": "fp8"} if runner.kernels.fp8_cache else {}),  # other engines keep their namespace
        **_later_facts(runner),
    }


def _later_facts(runner: Runner) -> dict[str, Any]:
    """Return the settings that earlier releases ignored, so that the pages which those stored without them miss.

    An engine that has none of them gets no fact, and so keeps its namespace.
    """
    models = runner.models.all

    facts: dict[str, Any] = {}
    if any(map(has_kv_scales, models)):
        facts["k_scale and v_scale"] = True  # their values are among the weights
    latent_layers = [layer for model in models for layer in model.modules() if isinstance(layer, LatentAttention)]
    if epsilons := {layer.kv_a_layernorm.eps for layer in latent_layers} - {LATENT_NORM_EPS}:
        facts["latent norm epsilon"] = sorted(epsilons)
    return facts


def namespace(facts: dict[str, Any]) -> bytes:
    return bytes.fromhex(digest(facts))


def _form(cache: Pools) -> list[Any]:
    if isinstance(cache, Cache):
        return [*cache.keys.shape[2:]]
    return [[dtype_name(pool.dtype), *pool.shape[1:]] for pool in cache]


def _shard(ranks: Ranks) -> list[int]:
    """Which heads and layers a page has. Replicas and attention groups share theirs."""
    heads = [ranks.attention.rank, ranks.attention.size]
    others = [ranks.pipeline.rank, ranks.pipeline.size, ranks.stage.size, ranks.expert_blocks]
    return heads if ranks.stage.size == ranks.pipeline.size == 1 else heads + others


def digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def _hash_file(path: Path | str) -> str:
    from xxhash import xxh3_128

    with open(path, "rb") as file:
        return file_digest(file, xxh3_128).hexdigest()


def hash_weights(checkpoint: Checkpoint) -> list[str]:
    pickle = checkpoint.only_pickle()
    return list(map(_hash_file, [pickle] if pickle else checkpoint.weight_files()))


def hash_tensor(tensor: Tensor) -> str:
    from xxhash import xxh3_128

    # On a copy, since a storage that numpy has seen can never be resized, as a trainer may do with its own.
    contents = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
    return f"{dtype_name(tensor.dtype)} {xxh3_128(contents.numpy().data).hexdigest()}"


def _settings(checkpoint: Checkpoint, has_encoder: bool) -> list[Any]:
    settings = {name: value for name, value in checkpoint.settings.items() if name not in _INERT_SETTINGS}
    return [settings, *(checkpoint.optional(name) for name in _PROCESSOR_FILES if has_encoder)]


def _code(choice: Choice) -> list[str]:
    """Ours and transformers' compute the same, in any release. A plugin's or a checkpoint's own may change."""
    if choice.origin == "plugin":
        return [choice.family.__name__, _hash_file(inspect.getfile(choice.family))]
    return list(map(_hash_file, sorted(choice.checkpoint.folder.glob("*.py")))) if choice.checkpoint.runs_code else []
