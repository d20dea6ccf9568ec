"""A model's files, in a folder or on the Hugging Face hub: its config, generation defaults and tokenizer."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer
from transformers.utils import cached_file

from tritium import values
from tritium.errors import InputError, unknown_name

_SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
    "min_new_tokens",
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "max_position_embeddings",
)
_INDEX = "model.safetensors.index.json"


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Libraries report a bad file with errors of many types; users get one line that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot read {what}: {str(error)[:400] or type(error).__name__}") from error


class Checkpoint:
    def __init__(
        self,
        model_path: str,
        revision: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.name, self.revision, self.trust_remote_code = model_path, revision, trust_remote_code
        self.local = Path(model_path).expanduser().is_dir()
        self.folder = Path(model_path).expanduser() if self.local else self._find_on_hub()
        settings = self._json("config.json") | dict(overrides or {})
        if overrides and "rope_parameters" in settings and overrides.keys() & {"rope_scaling", "rope_theta"}:
            # The older names, which model cards still use, change the newer field instead of replacing it.
            theta = {"rope_theta": settings.pop("rope_theta", settings["rope_parameters"].get("rope_theta"))}
            scaling = settings.pop("rope_scaling") if "rope_scaling" in overrides else settings["rope_parameters"]
            settings["rope_parameters"] = (scaling or {}) | theta
        if scheme := settings.get("quantization_config"):
            method = scheme.get("quant_method") if isinstance(scheme, dict) else scheme
            raise InputError(f"{self.name} is quantised ({method}), which is not supported")
        if not settings.get("architectures") or not settings.get("model_type"):
            raise InputError(f"{self.folder / 'config.json'} must have `architectures` and `model_type`")
        self.settings, self.overrides, self.architecture = settings, overrides or {}, settings["architectures"][0]

    def config(self) -> Any:
        with reading(self.folder / "config.json"):
            config = AutoConfig.for_model(**self.settings)
        for name in _SIZES:
            if getattr(config, name, None) is not None:
                values.integer(f"{name} in {self.folder / 'config.json'}", getattr(config, name), 1)
        known = {*AutoConfig.for_model(config.model_type).to_dict(), *self._json("config.json")}
        for name in self.overrides.keys() - known - {"rope_scaling", "rope_theta", "torch_dtype"}:
            raise unknown_name("config field in json_model_override_args:", name, known)
        return config

    def generation_defaults(self) -> tuple[dict[str, Any], Any]:
        """The sampling parameters that the checkpoint recommends, and its end-of-sequence id or ids."""
        given = self._json("generation_config.json") if (self.folder / "generation_config.json").exists() else {}
        defaults = {name: given[name] for name in _SAMPLING_DEFAULTS if given.get(name) is not None}
        if given.get("do_sample") is not None:
            defaults["temperature"] = defaults.get("temperature", 1.0) if given["do_sample"] else 0.0
        eos = given.get("eos_token_id")
        return defaults, self.settings.get("eos_token_id") if eos is None else eos

    def tokenizer(self) -> Any:
        """None if the checkpoint has none."""
        if self.local and not any((self.folder / name).exists() for name in _TOKENIZER_FILES):
            return None
        with reading(f"the tokenizer of {self.name}"):
            source, commit = (self.folder, None) if self.local else (self.name, self.folder.name)
            return AutoTokenizer.from_pretrained(source, revision=commit, trust_remote_code=self.trust_remote_code)

    def weight_files(self) -> list[Path]:
        names = ["model.safetensors"]
        if (self.folder / _INDEX).exists():
            with reading(self.folder / _INDEX):
                names = sorted(set(self._json(_INDEX)["weight_map"].values()))
        if not self.local:
            self._download(names, self.folder.name)
        for name in names:
            if not (self.folder / name).exists():
                raise InputError(f"{self.name} has no {name}; weights are read from safetensors only")
        return [self.folder / name for name in names]

    def _find_on_hub(self) -> Path:
        try:
            folder = Path(cached_file(self.name, "config.json", revision=self.revision) or "").parent
        except (OSError, ValueError) as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise InputError(
                f"model {self.name!r} is not a folder, and the Hugging Face hub did not give it: {str(cause)[:160]}"
            ) from error
        # The folder is named after the commit, so that every file comes from the same one.
        self._download(["generation_config.json", _INDEX], folder.name)
        return folder

    def _download(self, names: list[str], commit: str) -> None:
        """Fetch those of the files that exist. The hub's cache also remembers the ones that do not."""
        for name in names:
            with reading(f"{name} of {self.name} from the Hugging Face hub"):
                cached_file(self.name, name, revision=commit, _raise_exceptions_for_missing_entries=False)

    def _json(self, name: str) -> dict[str, Any]:
        with reading(self.folder / name):
            return dict(json.loads((self.folder / name).read_bytes()))
