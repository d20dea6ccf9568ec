"""A model's files, in a folder or on the Hugging Face hub: its config, generation defaults and tokenizer."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from safetensors import safe_open
from transformers import CONFIG_MAPPING
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

from tritium import values
from tritium.errors import InputError, located, unknown_name
from tritium.models.loading.overrides import ROPE_FIELDS, apply_overrides, is_sub_config
from tritium.models.loading.quantised.schemes import AT_LOAD, FIELDS, MODELOPT_FILE, Scheme, read_scheme
from tritium.models.loading.tokenizer import load_tokenizer
from tritium.models.loading.versions import require

_SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "max_new_tokens",
    "min_new_tokens",
)
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
)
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
_LONGCAT = ["LongcatFlashForCausalLM"], ["LongcatFlashNgramForCausalLM"]
_SINGLE_FILE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
Found = TypeVar("Found")


class Unreadable(InputError):
    """A file is absent or damaged, as opposed to a model that is not supported."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Libraries report a bad file with errors of many types; users get one line that names the file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise Unreadable(f"cannot read {what}: {str(error)[:400] or type(error).__name__}") from error


def some(names: Iterable[str]) -> str:
    first, *rest = sorted(names)
    return ", ".join([first, *rest[:4]]) + (f" and {len(rest) - 4} more" if len(rest) > 4 else "")


def _implied(config: Any, name: str, default: Any) -> Any:
    """A size that a config lacks follows from its other sizes, not from another model's."""
    if name == "head_dim":
        return config.hidden_size // config.num_attention_heads
    return config.num_attention_heads if name == "num_key_value_heads" else default


def _with_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers writes {"__float__": "Infinity"}."""
    if isinstance(value, dict):
        is_special = len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN")
        return float(value["__float__"]) if is_special else {name: _with_floats(each) for name, each in value.items()}
    return [*map(_with_floats, value)] if isinstance(value, list) else value


def _check_overrides(overrides: Mapping[str, Any], stored: Mapping[str, Any], config: Any, prefix: str = "") -> None:
    """Refuse an override of a field that neither config.json nor the config's class has."""
    for name, value in overrides.items():
        if name not in (*stored, "rope_scaling", "rope_theta", "torch_dtype"):
            known = type(config)().to_dict().keys()
            if name not in known and not (name in ROPE_FIELDS and "text_config" in stored):
                raise unknown_name("config field in json_model_override_args:", prefix + name, known)
        sub_config = getattr(config, name, None) if is_sub_config(name, value) else None
        if hasattr(sub_config, "to_dict"):
            _check_overrides(value, stored.get(name) or {}, sub_config, f"{prefix}{name}.")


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
        settings = apply_overrides(self._json("config.json"), overrides or {})
        names = settings.get("architectures")
        if names in _LONGCAT and settings.get("model_type") in (None, "longcat_flash_ngram"):
            settings["model_type"] = "longcat_flash"  # its makers' configs leave the type to their own code
        if not (
            names and isinstance(names, list) and all(isinstance(n, str) for n in (*names, settings.get("model_type")))
        ):
            raise InputError(f"{self.folder / 'config.json'} must have `architectures` and `model_type`")
        if settings["model_type"] == "mistral" and "layer_types" in settings:
            settings["model_type"] = "ministral"  # as transformers reads it
        self.settings, self.overrides, self.architecture = settings, overrides or {}, settings["architectures"][0]
        self.weights: Path | None = None  # a folder that stands in for the checkpoint's own weights
        self.modelopt_config = self.optional(MODELOPT_FILE)

    @property
    def scheme(self) -> Scheme | None:
        """How its weights are quantised, or are to be."""
        with located(self.name):
            return read_scheme(self.settings, self.modelopt_config)

    def quantise(self, kind: str) -> None:
        """The option `quantization`. As part of the settings, it also names the pages of the cache."""
        if scheme := self.scheme:
            if kind not in (scheme.method, *(form.kind for form in (scheme.dense, scheme.experts) if form)):
                raise InputError(f"{self.name} is already quantised ({scheme}), so quantization={kind!r} cannot apply")
        elif kind not in AT_LOAD:
            raise InputError(
                f"the config of {self.name} has no quantization_config, so quantization must be one of "
                f"{', '.join(AT_LOAD)}, got {kind!r}"
            )
        else:
            self.settings["quantization_config"] = {"quant_method": "at_load", "kind": kind}

    @property
    def has_code(self) -> bool:
        """Whether its model is defined by code of its own, which transformers lacks."""
        return (
            "AutoConfig" in (self.settings.get("auto_map") or ()) and self.settings["model_type"] not in CONFIG_MAPPING
        )

    @property
    def runs_code(self) -> bool:
        return self.has_code and self.trust_remote_code

    def changed(self, settings: Mapping[str, Any], weights: Path | None = None) -> "Checkpoint":
        """The same model with other sizes."""
        other = copy.copy(self)
        other.settings = {**settings, **{name: self.settings[name] for name in ("architectures", "model_type")}}
        other.overrides, other.weights = {}, weights
        other.modelopt_config = None
        return other

    def config(self, like: str = "") -> Any:
        """`like` is the model type that supplies the class if transformers has none, and any fields that it lacks."""
        settings, path = _with_floats(copy.deepcopy(self.settings)), self.folder / "config.json"
        model_type = settings.pop("model_type")
        for part in settings, settings.get("text_config") or {}:
            for name in FIELDS:
                part.pop(name, None)
        if not self.runs_code or like:
            require(like or model_type)
        if like and like not in CONFIG_MAPPING:
            raise unknown_name("`model_type` of the model file's class:", like, CONFIG_MAPPING.keys())
        with reading(path):
            kind = self._config_class(model_type, like)
            config = kind.from_dict(settings)
            for name, value in vars(CONFIG_MAPPING[like]()).items() if like and like != config.model_type else ():
                if not hasattr(config, name):
                    setattr(config, name, _implied(config, name, value))
        config.name_or_path = self.name
        for name in _SIZES:
            if isinstance(size := vars(config).get(name), int | float | str):
                values.integer(f"{name} in {path}", size, 1 if name != "max_position_embeddings" else -1)
        if self.overrides:
            _check_overrides(self.overrides, self._json("config.json"), config)
        return config

    def _config_class(self, model_type: str, like: str) -> Any:
        if self.runs_code:
            source, commit = self.source()
            return get_class_from_dynamic_module(self.settings["auto_map"]["AutoConfig"], source, revision=commit)
        if model_type in CONFIG_MAPPING or like:
            return CONFIG_MAPPING[model_type if model_type in CONFIG_MAPPING else like]
        if self.has_code:
            raise InputError(
                f"{self.name} is defined by Python code of its own. Read that code, and set trust_remote_code "
                f"(--trust-remote-code) to run it; or port it, starting with `tritium port {self.name} --output FILE`"
            )
        raise InputError(
            f"transformers has no model_type {model_type!r}. Upgrade it, or give the plugin's class a `model_type`"
        )

    def optional(self, name: str) -> Any:
        """A JSON file, or None if the checkpoint has no such file."""
        with reading(path := self._file(name)):
            return json.loads(path.read_bytes()) if path.exists() else None

    def understood(self, parse: Callable[[Callable[[str], Any]], Found]) -> Found:
        """What `parse` makes of the checkpoint's optional JSON files, which it reads by name."""
        with reading(f"the sentence-transformers files of {self.name}"):
            return parse(self.optional)

    def generation_defaults(self) -> tuple[dict[str, Any], Any]:
        """The sampling parameters that the checkpoint recommends, and its end-of-sequence id or ids."""
        given = self._json("generation_config.json") if (self.folder / "generation_config.json").exists() else {}
        defaults = {name: given[name] for name in _SAMPLING_DEFAULTS if given.get(name) is not None}
        if given.get("do_sample") is not None:
            defaults["temperature"] = defaults.get("temperature", 1.0) if given["do_sample"] else 0.0
        for source in given, self.settings, self.settings.get("text_config") or {}:
            if source.get("eos_token_id") is not None:
                return defaults, source["eos_token_id"]
        return defaults, None

    def generation_settings(self, config: Any) -> dict[str, Any]:
        """Return the generation config over the model's config, where older checkpoints keep the same fields."""
        settings = config.to_dict() | (self.optional("generation_config.json") or {})
        if settings.get("forced_decoder_ids") is None:
            settings["forced_decoder_ids"] = self.settings.get("forced_decoder_ids")
        return settings

    def tokenizer(self) -> Any:
        """None if the checkpoint has none."""
        if self.local and not any((self.folder / name).exists() for name in _TOKENIZER_FILES):
            return None
        with reading(f"the tokenizer of {self.name}"):
            source, commit = self.source()
            return load_tokenizer(source, commit, self.trust_remote_code, self.optional)

    def weight_files(self, subfolder: str = ".") -> list[Path]:
        if self.weights and subfolder == ".":
            return sorted(self.weights.glob("*.safetensors"))
        if subfolder == ".":
            self._file(self._single_file())  # on the hub, only a download shows whether it is there
            weight_map = self._weight_map()
            names = sorted(set(weight_map.values())) if weight_map else [self._single_file()]
        else:
            names = [str(Path(subfolder, _SINGLE_FILE))]
        for name in names:
            if not self._file(name).exists():
                raise InputError(
                    f"{self.name} has no {name}. Weights are read from safetensors only, since a pickle can run code: "
                    "convert one that you trust with transformers' from_pretrained and save_pretrained"
                )
        return [self.folder / name for name in names]

    def tensor_names(self) -> list[str] | None:
        """None if they cannot be known without a download of weights."""
        if weight_map := self._weight_map():
            return list(weight_map)
        if not (path := self.folder / self._single_file()).exists():
            return None
        with reading(f"{path}, which may be cut short"), safe_open(path, "pt") as file:
            return list(file.keys())

    def only_pickle(self) -> Path | None:
        """Its pytorch_model.bin, if it has no safetensors."""
        if (self.folder / _INDEX).exists() or self._file(self._single_file()).exists():
            return None
        return path if (path := self._file("pytorch_model.bin")).exists() else None

    def source(self) -> tuple[Any, str | None]:
        """The name and revision to give transformers."""
        return (self.folder, None) if self.local else (self.name, self.folder.name)

    def _named_weights(self) -> str | None:
        """Return the file of weights, or the index, that the config names in place of the usual ones."""
        name = self.settings.get("transformers_weights")
        if name is None:
            return None
        is_safetensors = isinstance(name, str) and name.endswith((".safetensors", ".safetensors.index.json"))
        if not is_safetensors or Path(name).name != name:
            raise InputError(f"transformers_weights must name a safetensors file beside config.json, got {name!r}")
        return name

    def _single_file(self) -> str:
        return self._named_weights() or _SINGLE_FILE

    def _weight_map(self) -> dict[str, str] | None:
        """Return each tensor's shard, or None if the weights are in one file.

        Saving a model in one file can leave an earlier index behind, so that file comes first, as in transformers. The
        index still counts if it lists that file among shards that all exist.
        """
        if named := self._named_weights():
            return self._read_index(named) if named.endswith(".json") else None
        if not (self.folder / _INDEX).exists():
            return None
        if not (self.folder / _SINGLE_FILE).exists():
            return self._read_index(_INDEX)
        try:
            weight_map = self._read_index(_INDEX)
        except Unreadable:
            return None
        shards = set(weight_map.values())
        is_current = _SINGLE_FILE in shards and all(self._file(shard).exists() for shard in shards)
        return weight_map if is_current else None

    def _read_index(self, name: str) -> dict[str, str]:
        with reading(self._file(name)):
            weight_map = dict(self._json(name)["weight_map"])
            if not all(isinstance(shard, str) for shard in weight_map.values()):
                raise ValueError("its weight_map must give the names of files")
            return weight_map

    def _file(self, name: str) -> Path:
        if not self.local:
            self._download([name], self.folder.name)
        return self.folder / name

    def _find_on_hub(self) -> Path:
        try:
            folder = Path(cached_file(self.name, "config.json", revision=self.revision) or "").parent
        except (OSError, ValueError) as error:
            cause: BaseException = error
            while cause.__cause__ is not None:
                cause = cause.__cause__
            raise Unreadable(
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
