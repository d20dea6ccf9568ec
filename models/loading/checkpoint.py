"""A model as it is published: its config, generation defaults, tokenizer and weight files."""

import copy
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import transformers
from transformers import CONFIG_MAPPING
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tritium.errors import InputError, located, unknown_name
from tritium.models.loading.files import INDEX, SINGLE_FILE, ModelFiles, reading
from tritium.models.loading.kimi_tokenizer import has_kimi_tokenizer, load_kimi_tokenizer
from tritium.models.loading.overrides import apply_overrides, check_overrides
from tritium.models.loading.quantised.methods import AT_LOAD_KINDS, MODELOPT_FILE, canonical_method, read_scheme
from tritium.models.loading.quantised.schemes import AT_LOAD, Scheme
from tritium.models.loading.settings import (
    MODEL_TYPE_ALIASES,
    add_missing_fields,
    check_sizes,
    config_arguments,
    settle_model_type,
)
from tritium.models.loading.speculators import flatten_speculators_config
from tritium.models.loading.spellings import respell
from tritium.models.loading.tensor_file import TensorFile
from tritium.models.loading.tokenizer import built_in_chat_template, load_tokenizer
from tritium.models.loading.versions import require_release

_GENERATION_CONFIG = "generation_config.json"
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
    "tekken.json",
)
_WEIGHT_FILE_GLOBS = ("*.safetensors", "pytorch_model*.bin", "*.pt", "*.pth", "*.gguf")

Parsed = TypeVar("Parsed")


class Checkpoint:
    """A model in a folder or on the Hugging Face hub. Creating one reads its config, and none of its weights."""

    def __init__(
        self,
        model_path: str,
        revision: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`overrides` is the option `json_model_override_args`."""
        self.name = model_path
        self.trust_remote_code = trust_remote_code
        self.files = ModelFiles(model_path, revision)
        self.tokenizer_files = self.files
        self.folder = self.files.folder
        self.local = self.files.is_local
        self.overrides = overrides or {}
        # The contents of config.json, with the overrides in place, in the spellings of transformers' class.
        self.settings = apply_overrides(self.files.json_object("config.json"), self.overrides)
        self.settings = flatten_speculators_config(self.settings)
        settle_model_type(self.settings, self.folder / "config.json")
        with located(model_path):
            respell(self.settings)
        self.architecture: str = self.settings["architectures"][0]
        self.weights_folder: Path | None = None  # stands in for the checkpoint's own weights
        self.modelopt_config = self.optional_json(MODELOPT_FILE)

    def with_settings(self, settings: Mapping[str, Any], weights_folder: Path | None = None) -> "Checkpoint":
        """Return the same architecture with other settings, such as smaller sizes, and perhaps other weights."""
        other = copy.copy(self)
        other.settings = dict(settings)
        other.settings["architectures"] = self.settings["architectures"]
        other.settings["model_type"] = self.settings["model_type"]
        other.overrides = {}
        other.weights_folder = weights_folder
        other.modelopt_config = None
        return other

    def source(self) -> tuple[Any, str | None]:
        """Return the name and the revision under which transformers finds these very files."""
        return self.files.source()

    def optional_json(self, name: str) -> Any:
        """Return the contents of a JSON file, or None if the checkpoint has no such file."""
        return self.files.optional_json(name)

    # Quantisation

    @property
    def scheme(self) -> Scheme | None:
        """The parsed `quantization_config`: how the weights are quantised, or are to be quantised at load."""
        with located(self.name):
            return read_scheme(self.settings, self.modelopt_config)

    def quantise(self, kind: str) -> None:
        """Apply the option `quantization`. It becomes a part of the settings, and so of the names of KV pages."""
        scheme = self.scheme
        if scheme is not None:
            if canonical_method(kind) != scheme.method and kind not in scheme.kinds:
                raise InputError(f"{self.name} is already quantised ({scheme}), so quantization={kind!r} cannot apply")
            return
        if kind not in AT_LOAD_KINDS:
            raise InputError(
                f"the config of {self.name} has no quantization_config, so quantization must be one of "
                f"{', '.join(AT_LOAD_KINDS)}, got {kind!r}"
            )
        self.settings["quantization_config"] = {"quant_method": AT_LOAD, "kind": kind}

    # The config

    @property
    def has_code(self) -> bool:
        """Whether the model is defined by Python code in the checkpoint, and not by transformers."""
        has_config_class = "AutoConfig" in (self.settings.get("auto_map") or ())
        return has_config_class and self._model_type not in CONFIG_MAPPING

    @property
    def _model_type(self) -> str:
        """The model type, under transformers' name for it if that is another."""
        return MODEL_TYPE_ALIASES.get(self.settings["model_type"], self.settings["model_type"])

    @property
    def runs_code(self) -> bool:
        """Whether the model has such code, and the user allows it to run."""
        return self.has_code and self.trust_remote_code

    def config(self, like: str = "") -> Any:
        """Return the settings as a config object of transformers.

        `like` is the model type that supplies the class if transformers has none, and any fields that the class lacks.
        """
        path = self.folder / "config.json"
        model_type = self._model_type
        if not self.runs_code or like:
            require_release(like or model_type)
        if like and like not in CONFIG_MAPPING:
            raise unknown_name("`model_type` of the model file's class:", like, CONFIG_MAPPING.keys())
        with reading(path):
            config = self._config_class(model_type, like).from_dict(config_arguments(self.settings))
            if like and type(config) is not CONFIG_MAPPING[like]:
                add_missing_fields(config, like)
        config.name_or_path = self.name
        check_sizes(config, path)
        if self.overrides:
            check_overrides(self.overrides, self.files.json_object("config.json"), config)
        return config

    def _config_class(self, model_type: str, like: str) -> Any:
        """Return the checkpoint's own config class if it may run, and else transformers'.

        A model file for one of transformers' architectures always gets transformers' class. A checkpoint's own is then
        an older copy of it, which lacks the fields that have been added or derived since.
        """
        # `dir(transformers)` would take a third of a second, as it is quadratic in the number of names.
        has_newer_class = bool(like) and self.architecture in transformers.__all__  # type: ignore[attr-defined]
        if self.runs_code and not has_newer_class:
            source, commit = self.source()
            return get_class_from_dynamic_module(self.settings["auto_map"]["AutoConfig"], source, revision=commit)
        if model_type in CONFIG_MAPPING:
            return CONFIG_MAPPING[model_type]
        if like:
            return CONFIG_MAPPING[like]
        if self.has_code:
            raise InputError(
                f"{self.name} is defined by Python code of its own. Read that code, and set trust_remote_code "
                f"(--trust-remote-code) to run it; or port it, starting with `tritium port {self.name} --output FILE`"
            )
        raise InputError(
            f"transformers has no model_type {model_type!r}. Upgrade it, or give the plugin's class a `model_type`"
        )

    def read_sentence_transformers(self, parse: Callable[[Callable[[str], Any]], Parsed]) -> Parsed:
        """Return what `parse` makes of the sentence-transformers files, which it reads with `optional_json`."""
        with reading(f"the sentence-transformers files of {self.name}"):
            return parse(self.optional_json)

    # Generation and the tokenizer

    def generation_defaults(self) -> tuple[dict[str, Any], Any]:
        """Return the sampling parameters that the checkpoint recommends, and its end-of-sequence id or ids."""
        generation = {}
        if (self.folder / _GENERATION_CONFIG).exists():
            generation = self.files.json_object(_GENERATION_CONFIG)
        defaults = {name: generation[name] for name in _SAMPLING_DEFAULTS if generation.get(name) is not None}
        if generation.get("do_sample") is not None:
            defaults["temperature"] = defaults.get("temperature", 1.0) if generation["do_sample"] else 0.0
        for settings in generation, self.settings, self.settings.get("text_config") or {}:
            if settings.get("eos_token_id") is not None:
                return defaults, settings["eos_token_id"]
        return defaults, None

    def generation_settings(self, config: Any) -> dict[str, Any]:
        """Return the generation config over the model's config, where older checkpoints keep the same fields."""
        settings = config.to_dict() | (self.optional_json(_GENERATION_CONFIG) or {})
        if settings.get("forced_decoder_ids") is None:
            settings["forced_decoder_ids"] = self.settings.get("forced_decoder_ids")
        return settings

    def use_tokenizer_of(self, tokenizer_path: str) -> None:
        """Apply the option `tokenizer_path`: take the tokenizer from another folder or hub repository."""
        files = ModelFiles(tokenizer_path, revision=None, first_file="tokenizer_config.json")
        if not _may_have_tokenizer(files):
            raise InputError(f"{tokenizer_path} has no tokenizer: none of {', '.join(_TOKENIZER_FILES)}")
        self.tokenizer_files = files

    def tokenizer(self) -> Any:
        """Load the checkpoint's tokenizer, or return None if it has none."""
        files = self.tokenizer_files
        with reading(f"the tokenizer of {files.name}"):
            if has_kimi_tokenizer(files):
                return load_kimi_tokenizer(files)
            if not _may_have_tokenizer(files):
                return None
            source, commit = files.source()
            tokenizer = load_tokenizer(source, commit, self.trust_remote_code, files.optional_json)
            tokenizer.chat_template = tokenizer.chat_template or built_in_chat_template(self._model_type)
            return tokenizer

    # The weights

    def weight_files(self, subfolder: str = ".") -> list[Path]:
        """Return the safetensors files of the model, or of a module in a subfolder, after any download."""
        if subfolder != ".":
            names = [str(Path(subfolder, SINGLE_FILE))]
        elif self.weights_folder:
            return sorted(self.weights_folder.glob("*.safetensors"))
        else:
            self.files.path(self._single_file())  # on the hub, only a download shows whether it is there
            weight_map = self._weight_map()
            names = sorted(set(weight_map.values())) if weight_map else [self._single_file()]

        for name in names:
            if not self.files.path(name).exists():
                raise InputError(
                    f"{self.name} has no {name}. Weights are read from safetensors only, since a pickle can run code: "
                    "convert one that you trust with transformers' from_pretrained and save_pretrained"
                )
        return [self.files.watch(self.folder / name) for name in names]

    def holds_weights(self) -> bool:
        """Return whether the folder has weights in any common format, even one that cannot be loaded."""
        return any(any(self.folder.glob(pattern)) for pattern in _WEIGHT_FILE_GLOBS)

    def check_weight_files(self) -> None:
        """Raise unless every safetensors file exists and is as long as its header says. No tensor is read."""
        for path in self.weight_files():
            TensorFile(path).read_header()

    def tensor_names(self) -> list[str] | None:
        """Return the names of all tensors, or None if they cannot be known without a download of weights."""
        weight_map = self._weight_map()
        if weight_map:
            return list(weight_map)
        path = self.folder / self._single_file()
        if not path.exists():
            return None
        return list(TensorFile(path).read_header())

    def only_pickle(self) -> Path | None:
        """Return the path of pytorch_model.bin if the checkpoint has that file and no safetensors."""
        if (self.folder / INDEX).exists() or self.files.path(self._single_file()).exists():
            return None
        path = self.files.path("pytorch_model.bin")
        return self.files.watch(path) if path.exists() else None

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
        return self._named_weights() or SINGLE_FILE

    def _weight_map(self) -> dict[str, str] | None:
        """Return the file of each tensor, or None if the weights are in one file."""
        named = self._named_weights()
        if named is None:
            return self.files.weight_map()
        return self.files.read_index(named) if named.endswith(".json") else None


def _may_have_tokenizer(files: ModelFiles) -> bool:
    """Return False for a folder without a tokenizer's files. On the hub, only a download would show that."""
    if not files.is_local or any((files.folder / name).exists() for name in _TOKENIZER_FILES):
        return True
    return has_kimi_tokenizer(files)
