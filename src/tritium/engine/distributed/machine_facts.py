"""Lists the *facts* that all machines must agree on: the version, the options, the config and the weights.

The driver compares them when a machine joins.
"""

import json
import os
from dataclasses import asdict
from hashlib import sha256
from typing import Any

import torch

import tritium
from tritium.engine.config.layout import Layout
from tritium.engine.config.options import Options
from tritium.engine.worker.dtypes import choose_dtype
from tritium.kernels.runtime.registry import dtype_name
from tritium.models.choice import ModelChoice

# How much of each weight file the machines compare.
_BLOCKS_PER_FILE = 256
_BLOCK_BYTES = 4096
_DIGEST_CHARACTERS = 16

# The options that may differ between machines.
_LOCAL_OPTIONS = {
    # Paths and addresses.
    "model_path",
    "tokenizer_path",
    "speculative_draft_model_path",
    "plugins",
    "tuning_dir",
    "device",
    "hicache_storage_url",
    "node_rank",
    "dist_init_addr",
    # Options that change nothing that a rank computes.
    "dist_timeout",
    "watchdog_timeout",
    "log_level",
    "decode_log_interval",
    "chat_template",
    "skip_tokenizer_init",
    "allow_auto_truncate",
    "disaggregation_bootstrap_host",
    "disaggregation_bootstrap_port",
    "disaggregation_timeout",
}


def machine_facts(options: Options, choice: ModelChoice, device_type: str) -> dict[str, Any]:
    """Return this machine's facts, under the names that an error shows if one differs."""
    settings = {name: value for name, value in choice.checkpoint.settings.items() if name != "_name_or_path"}
    config_json = json.dumps(settings, sort_keys=True, default=str)
    option_values = json.loads(json.dumps(asdict(options)))  # as plain data, the form in which another machine's arrive
    return {
        "tritium": tritium.__version__,
        **{name: value for name, value in option_values.items() if name not in _LOCAL_OPTIONS},
        "device": device_type,
        # What `auto` means depends on a machine's processor.
        "dtype": dtype_name(choose_dtype(options, choice, torch.device(device_type)).dtype),
        "config.json": sha256(config_json.encode()).hexdigest()[:_DIGEST_CHARACTERS],
        "hicache_storage_url": "set" if options.hicache_storage_url else None,
        "weights": _digest_weight_sample(options, choice),
    }


def _digest_weight_sample(options: Options, choice: ModelChoice) -> str | None:
    """Return a digest of evenly spaced blocks of each weight file. Reading all of a large model would take minutes."""
    if Layout.of(options).site.total == 1 or options.load_format == "dummy":
        return None
    digest = sha256()
    for path in choice.checkpoint.weight_files():
        size = path.stat().st_size
        stride = max(size // _BLOCKS_PER_FILE, _BLOCK_BYTES)
        with path.open("rb") as file:
            for offset in range(0, size, stride):
                digest.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
    return digest.hexdigest()[:_DIGEST_CHARACTERS]
