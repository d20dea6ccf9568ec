"""A model's files, in a folder or on the Hugging Face hub: its config, generation defaults and tokenizer."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from safetensors import safe_open
from transformers import CONFIG_MAPPING, AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import cached_file

from tritium import values
from tritium.errors import InputError, located, unknown_name
from tritium.models.quantised.schemes import AT_LOAD, FIELDS, Scheme, read_scheme
from tritium.models.versions import require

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

    @property
    def scheme(self) -> Scheme | None:
        """How its weights are quantised, or are to be."""
        with located(self.name):
            return read_scheme(self.settings)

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
        if unknown := self.overrides.keys() - {*self._json("config.json"), "rope_scaling", "rope_theta", "torch_dtype"}:
            for name in unknown - (known := kind().to_dict().keys()):
                raise unknown_name("config field in json_model_override_args:", name, known)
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
        eos = given.get("eos_token_id")
        text = self.settings.get("text_config") or {}
        return defaults, self.settings.get("eos_token_id", text.get("eos_token_id")) if eos is None else eos

    def tokenizer(self) -> Any:
        """None if the checkpoint has none."""
        if self.local and not any((self.folder / name).exists() for name in _TOKENIZER_FILES):
            return None
        with reading(f"the tokenizer of {self.name}"):
            source, commit = self.source()
            return AutoTokenizer.from_pretrained(source, revision=commit, trust_remote_code=self.trust_remote_code)

    def weight_files(self, subfolder: str = ".") -> list[Path]:
        if self.weights and subfolder == ".":
            return sorted(self.weights.glob("*.safetensors"))
        names = [str(Path(subfolder, "model.safetensors"))]
        if subfolder == "." and (self.folder / _INDEX).exists():
            with reading(self.folder / _INDEX):
                names = sorted(set(self._json(_INDEX)["weight_map"].values()))
        for name in names:
            if not self._file(name).exists():
                raise InputError(
                    f"{self.name} has no {name}. Weights are read from safetensors only, since a pickle can run code: "
                    "convert one that you trust with transformers' from_pretrained and save_pretrained"
                )
        return [self.folder / name for name in names]

    def tensor_names(self) -> list[str] | None:
        """None if they cannot be known without a download of weights."""
        with reading(self.folder / _INDEX):
            if (self.folder / _INDEX).exists():
                return list(self._json(_INDEX)["weight_map"])
        if not (path := self.folder / "model.safetensors").exists():
            return None
        with reading(f"{path}, which may be cut short"), safe_open(path, "pt") as file:
            return list(file.keys())

    def only_pickle(self) -> Path | None:
        """Its pytorch_model.bin, if it has no safetensors."""
        if (self.folder / _INDEX).exists() or self._file("model.safetensors").exists():
            return None
        return path if (path := self._file("pytorch_model.bin")).exists() else None

    def source(self) -> tuple[Any, str | None]:
        """The name and revision to give transformers."""
        return (self.folder, None) if self.local else (self.name, self.folder.name)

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
