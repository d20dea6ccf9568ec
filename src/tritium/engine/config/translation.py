"""Turns arguments that were written for SGLang into our options, by the tables in `sglang_flags.py`.

Flags, keywords of `Engine` and keys of a config file all come through here. Translating twice changes and logs nothing.
"""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tritium import values
from tritium.engine.config import sglang_flags
from tritium.engine.config.option_fields import check_options, options_by_spelling
from tritium.errors import InputError, unknown_name
from tritium.logs import set_log_level

_log = logging.getLogger("tritium")

_IGNORED = {name: row for row in (sglang_flags.SERVER_ONLY, *sglang_flags.IGNORED) for name in row.neutral_values()}
_REFUSED = {name: row for row in sglang_flags.REFUSED for name in row.neutral_values()}
SGLANG_NAMES = (*sglang_flags.FOLLOWED, *_IGNORED, *_REFUSED)


def translate(arguments: Mapping[str, Any], *option_classes: Any) -> dict[str, Any]:
    """Return the arguments as options of these classes, under their main names, and log what was changed or ignored."""
    translation = Translation(arguments, *option_classes)
    if translation.notices:
        log_level = check_options({"log_level": translation.options.get("log_level")}, *option_classes)
        set_log_level(log_level.get("log_level"))
    for notice in translation.notices:
        _log.warning("%s", notice)
    return translation.options


class Translation:
    """The options that some arguments stand for, and a notice of each difference. Values are not checked yet.

    Making one raises an `InputError` that names every unknown or refused argument.
    """

    def __init__(self, arguments: Mapping[str, Any], *option_classes: Any) -> None:
        self.options: dict[str, Any] = {}
        self.notices: list[str] = []
        self._faults: list[str] = []

        followed = self._sort_arguments(arguments, option_classes)
        self._translate_values()
        if self._faults:
            raise InputError("; ".join(self._faults))
        for name, value in followed.items():
            self._follow(name, value)
        self._translate_speculation()
        self._translate_adapters()
        self._drop_settings_of_ranks()

    def _sort_arguments(self, arguments: Mapping[str, Any], option_classes: tuple[Any, ...]) -> dict[str, Any]:
        """Keep our own options, note what is ignored, refused or unknown, and return the flags to follow."""
        declared = options_by_spelling(*option_classes)
        followed = {}
        ignored_by_reason: dict[str, list[str]] = {}
        for name, value in arguments.items():
            if name not in declared and name not in SGLANG_NAMES:
                self._faults.append(str(unknown_name("option", name, [*declared, *SGLANG_NAMES])))
            elif value is None:
                continue
            elif name in declared:
                self.options[declared[name].name] = value
            elif value is False or (isinstance(value, list | tuple) and not value):
                continue
            elif name in _IGNORED:
                ignored_by_reason.setdefault(_IGNORED[name].reason, []).append(name)
            elif name not in _REFUSED:
                followed[name] = value
            elif str(value) not in _REFUSED[name].neutral_values()[name]:
                self._faults.append(f"SGLang's {name} is not supported ({_REFUSED[name].reason})")

        # Values are left out, since some of them hold credentials.
        self.notices += [f"ignoring {', '.join(names)}: {reason}" for reason, names in ignored_by_reason.items()]
        return followed

    def _translate_values(self) -> None:
        for row in sglang_flags.REFUSED_VALUES:
            if self._has_value_of(row):
                self._faults.append(f"{row.option}={self.options[row.option]} is not supported ({row.reason})")
        for row in sglang_flags.MAPPED_VALUES:
            if self._has_value_of(row):
                theirs = self.options.pop(row.option)
                if row.ours is None:
                    self.notices.append(f"ignoring {row.option}={theirs}: {row.reason}")
                else:
                    self.options[row.option] = row.ours
                    self.notices.append(f"taking {row.option}={theirs} as {row.ours}: {row.reason}")

    def _has_value_of(self, row: sglang_flags.Values) -> bool:
        value = self.options.get(row.option)
        text = f"{value:g}" if isinstance(value, float) else str(value).lower()
        return text in row.theirs.split()

    def _follow(self, name: str, value: Any) -> None:
        """Set the option that one of the `FOLLOWED` flags stands for."""
        match name:
            case "base_gpu_id":
                self._follow_base_gpu_id(values.integer(name, value, 0))
            case "cuda_graph_bs" | "cuda_graph_bs_decode":
                sizes = value if isinstance(value, list | tuple) else [value]
                self._set(name, "cuda_graph_max_bs", max(values.integer(name, size, 1) for size in sizes))
            case "cuda_graph_max_bs_decode":
                self._set(name, "cuda_graph_max_bs", value)
            case "cuda_graph_backend_decode" if value != "disabled":
                self.notices.append(f"ignoring {name}: tritium plans its own graphs")
            case "cuda_graph_backend_decode" | "disable_decode_cuda_graph":
                self._set(name, "disable_cuda_graph", True)
            case "kv_canary" | "moe_a2a_backend" if value == "none":
                pass
            case "kv_canary":
                self._set(name, "enable_kv_canary", True)
            case "moe_a2a_backend" | "enable_ep_moe" | "enable_deepep_moe":
                self._set(name, "ep_size", self.options.get("tp_size", 1))
            case "nccl_init_addr":
                self._set(name, "dist_init_addr", value)
            case _:
                assert name.endswith("prefill_context_parallel"), name
                self._set(name, "enable_prefill_cp", value)

    def _follow_base_gpu_id(self, gpu_id: int) -> None:
        device = str(self.options.get("device", "auto"))
        if gpu_id == 0 or device == "cpu":
            return
        if device not in ("auto", "cuda"):
            raise InputError(f"base_gpu_id={gpu_id} and device={device} both choose the first GPU; give one of them")
        self._set("base_gpu_id", "device", f"cuda:{gpu_id}")

    def _set(self, cause: str, option: str, value: Any) -> None:
        self.options[option] = value
        self.notices.append(f"{cause} sets {option}={value}")

    def _translate_speculation(self) -> None:
        """Follow SGLang, whose EAGLE also means a model's own head, and whose chains take their size from the depth."""
        options = self.options
        algorithm = str(options.get("speculative_algorithm")).upper()
        draft_path = options.get("speculative_draft_model_path")
        if algorithm == "EAGLE" and draft_path in (None, options.get("model_path")):
            options.pop("speculative_draft_model_path", None)
            self._set("EAGLE with no separate draft model", "speculative_algorithm", "NEXTN")

        depth = options.get("speculative_num_steps")
        if options.get("speculative_eagle_topk") == 1 and isinstance(depth, int):
            num_tokens = options.get("speculative_num_draft_tokens")
            if isinstance(num_tokens, int) and num_tokens != depth + 1:
                self._set("speculative_eagle_topk=1", "speculative_num_draft_tokens", depth + 1)

    def _translate_adapters(self) -> None:
        """Turn the entries of `lora_paths` that are objects, or JSON for one, into "name=folder"."""
        entries = self.options.get("lora_paths")
        if isinstance(entries, list | tuple):
            self.options["lora_paths"] = [self._adapter_entry(entry) for entry in entries]

    def _adapter_entry(self, entry: Any) -> Any:
        if isinstance(entry, str) and entry.lstrip().startswith("{"):
            with suppress(ValueError, RecursionError):  # then it is a folder's name
                entry = json.loads(entry)
        if not isinstance(entry, Mapping):
            return entry
        name = values.text("lora_name in lora_paths", entry.get("lora_name"))
        path = values.text("lora_path in lora_paths", entry.get("lora_path"))
        if "=" in name:
            raise InputError(f"a name in lora_paths cannot have '=', got {name!r}")
        if entry.get("pinned"):
            self.notices.append(f"ignoring pinned of the adapter {name}: it keeps its slot until another needs it")
        return f"{name}={path}"

    def _drop_settings_of_ranks(self) -> None:
        """Drop what launchers give to every engine, but only several ranks can use."""
        if any(self.options.get(size, 1) != 1 for size in ("tp_size", "pp_size", "dp_size", "nnodes")):
            return
        for name in "dist_init_addr", "watchdog_timeout":
            if self.options.pop(name, None) is not None:
                self.notices.append(f"ignoring {name}: the engine has one rank")
