"""A config's `quantization_config`. It names the method; the tensors themselves say which modules it applies to."""

import re
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from math import gcd
from reprlib import repr as brief
from typing import Any, NamedTuple

from tritium import values
from tritium.errors import InputError, located
from tritium.kernels.linear.quantised import Form

AT_LOAD = "int8", "int4", "fp8"
FIELDS = "quantization_config", "compression_config"  # the second is compressed-tensors' older name
MODELOPT_FILE = "hf_quant_config.json"
_AT_LOAD_GROUP = 128
_ROOTS = "", "model.", "model.language_model.", "language_model.model."
_FORMATS = "dense", "int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"
_SKIP_FIELDS = "modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules"
_E4M3_NAMES = "e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"
_MODELOPT_ALGORITHMS = {"quant_algo": ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), "kv_cache_quant_algo": ("FP8", "INT8")}
_FORMATS_OF_32 = "mxfp4-pack-quantized", "mxfp8-quantized"


class SkippedModules(NamedTuple):
    """The modules that a config leaves unquantised. There can be hundreds, so plain names are kept in a set."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    @staticmethod
    def of(entries: Iterable[str]) -> "SkippedModules":
        """Each entry is a name, a name with `*`, or a regular expression after `re:`."""
        names = set()
        patterns = []
        for entry in entries:
            if entry.startswith("re:"):
                patterns.append(re.compile(entry.removeprefix("re:")))
            elif "*" in entry:
                glob = re.escape(entry).replace(r"\*", ".*")
                patterns.append(re.compile(rf"(.*\.)?{glob}(\.|$)"))
            else:
                names.add(entry)
        return SkippedModules(frozenset(names), tuple(patterns))

    def matches(self, module: str) -> bool:
        """Return whether a pattern matches the module's path, or a name is a run of whole parts of it."""
        parts = module.split(".")
        for start, end in combinations(range(len(parts) + 1), 2):
            if ".".join(parts[start:end]) in self.names:
                return True
        return any(pattern.match(module) for pattern in self.patterns)


class Scheme(NamedTuple):
    method: str  # the config's, or "at_load"
    # For where no tensors are read: the forms of dense and of expert weights, and patterns of the modules left out.
    dense: Form | None
    experts: Form | None
    skipped: SkippedModules = SkippedModules()
    blocks: tuple[tuple[int, int], ...] = ()  # the rows and columns that may share a scale
    offset: int = 0  # by which GPTQ's stored zeros are short

    @property
    def is_at_load(self) -> bool:
        return self.method == "at_load"

    def __str__(self) -> str:
        return f"{self.method.replace('_', ' ')} {self.dense or self.experts}"

    def form(self, name: str, inputs: int, is_expert: bool) -> Form | None:
        form = self.experts if is_expert else self.dense
        if form is None or any(self.skipped.matches(root + name) for root in _ROOTS):
            return None
        group = gcd(form.group, inputs) if self.method == "at_load" and form.group else form.group
        return form._replace(group=group * (group < inputs))


def read_scheme(settings: Mapping[str, Any], modelopt_config: Any = None) -> Scheme | None:
    """Return the scheme that config.json declares, or else ModelOpt's hf_quant_config.json."""
    found = (part.get(name) for part in (settings, settings.get("text_config") or {}) for name in FIELDS)
    given = next(filter(None, found), None)
    with located(MODELOPT_FILE):
        from_modelopt = _read_modelopt_file(modelopt_config)
    if not given:
        return from_modelopt

    scheme = _read_quantization_config(given)
    if from_modelopt and from_modelopt.dense:
        if scheme.method == "modelopt":
            return from_modelopt
        if not scheme.dense or scheme.dense.kind != from_modelopt.dense.kind:
            raise InputError(f"config.json says {scheme}, but {MODELOPT_FILE} says {from_modelopt}")
    return scheme._replace(experts=Form("fp4", 32)) if settings.get("expert_dtype") == "fp4" else scheme


def _read_modelopt_file(contents: Any) -> Scheme | None:
    """Return None if there is no such file, or if it quantises neither the weights nor the cache."""
    if contents is None:
        return None
    given = contents.get("quantization", contents) if isinstance(contents, dict) else None
    if not isinstance(given, dict) or not given.keys() & {"quant_algo", "kv_cache_quant_algo"}:
        raise InputError(f"it must have a quant_algo, got {brief(contents)}")
    if not given.get("quant_algo") and not given.get("kv_cache_quant_algo"):
        return None
    return _read_quantization_config(given | {"quant_method": "modelopt"})


def _read_quantization_config(given: Any) -> Scheme:
    if isinstance(given, dict) and "quant_algo" in given:  # older releases of ModelOpt name no method
        given = {"quant_method": "modelopt"} | given
    method = given.get("quant_method") if isinstance(given, dict) else None
    if not isinstance(method, str):
        raise InputError(f"quantization_config must have a quant_method, got {brief(given)}")
    if (method := method.lower()) not in _READERS:
        known = ", ".join(name for name in _READERS if name != "at_load")
        raise InputError(f"the quantisation method {method!r} is not supported; these are: {known}")
    try:
        scheme = _READERS[method](given)
        listed = next(filter(None, map(given.get, _SKIP_FIELDS)), ())
        dynamic = [f"re:{name[2:]}" for name in given.get("dynamic") or () if name.startswith("-:")]
        return scheme._replace(skipped=SkippedModules.of([*listed, *dynamic]))
    except (AttributeError, LookupError, TypeError, re.error) as error:
        raise InputError(f"cannot read the quantization_config of {method}: {error!r}") from None


def _require(given: Mapping[str, Any], method: str, name: str, *allowed: Any) -> Any:
    """The first of `allowed` is the default."""
    value = allowed[0] if given.get(name) is None else given[name]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise InputError(f"{method} with {name}={brief(value)} is not supported, only {', '.join(map(repr, allowed))}")
    return value


def _group(given: Mapping[str, Any], default: int = 128) -> int:
    return max(values.integer("group_size", given.get("group_size") or default, -1), 0)


def _block(given: Any, name: str) -> tuple[int, int]:
    if len(sizes := given.split("x") if isinstance(given, str) else given) != 2:
        raise InputError(f"{name} must be two sizes, got {brief(given)}")
    rows, columns = (values.integer(name, int(each) if str(each).isdigit() else each, 1) for each in sizes)
    return rows, columns


def _at_load(given: Mapping[str, Any]) -> Scheme:
    kind = _require(given, "quantising at load", "kind", *AT_LOAD)
    form = Form(kind, _AT_LOAD_GROUP, True) if kind == "int4" else Form(kind)
    return Scheme("at_load", form, form)


def _fp8(given: Mapping[str, Any]) -> Scheme:
    _require(given, "fp8", "fmt", *_E4M3_NAMES)
    blocks = (_block(given["weight_block_size"], "weight_block_size"),) if given.get("weight_block_size") else ()
    form = Form("fp8", blocks[0][1] if blocks else 0)
    return Scheme(given["quant_method"].lower(), form, form, blocks=blocks)


def _modelopt(given: Mapping[str, Any]) -> Scheme:
    """Read NVIDIA ModelOpt's settings. Without a `quant_algo`, only the cache has scales."""
    given = given.get("quantization", given)
    for name, supported in _MODELOPT_ALGORITHMS.items():
        if given.get(name) and given[name].upper() not in supported:
            raise InputError(f"modelopt with {name}={given[name]!r} is not supported, only {', '.join(supported)}")
    form = Form("fp8") if given.get("quant_algo") else None
    return Scheme("modelopt", form, form)


def _awq(given: Mapping[str, Any]) -> Scheme:
    for name, allowed in ("bits", 4), ("version", "gemm"), ("format", "gemm"), ("zero_point", True):
        _require(given, "awq", name, allowed)
    form = Form("int4", group := _group(given), True)
    return Scheme("awq", form, form, blocks=((1, group),))


def _gptq(given: Mapping[str, Any]) -> Scheme:
    bits = _require(given, "gptq", "bits", 4, 8)
    for name, allowed in ("pack_dtype", "int32"), ("is_marlin_format", False), ("rotation", None), ("adapter", None):
        _require(given, "gptq", name, allowed)
    field = "checkpoint_format" if given.get("checkpoint_format") else "format"
    layout = _require(given, "gptq", field, "gptq", "gptq_v2")
    form = Form(f"int{bits}", group := _group(given), given.get("sym") is False)
    return Scheme("gptq", form, form, blocks=((1, group),), offset=int(layout == "gptq"))


def _compressed_tensors(given: Mapping[str, Any]) -> Scheme:
    method, forms, blocks = "compressed-tensors", [], []
    if given.get("transform_config"):
        raise InputError(f"{method} with a transform_config is not supported")
    _require(given.get("sparsity_config") or {}, f"{method}' sparsity_config", "format", "dense")
    groups = list((given.get("config_groups") or {}).values())
    for each in given, *groups:
        _require(each, method, "format", *_FORMATS, *_FORMATS_OF_32)
    for weights in (each["weights"] for each in groups if each.get("weights")):
        kind = {"int": "int", "float": "fp"}[_require(weights, method, "type", "int", "float")]
        bits = _require(weights, method, "num_bits", 8, 4)
        strategy = _require(weights, method, "strategy", "tensor", "channel", "group", "block")
        block = (
            _block(weights["block_structure"], "block_structure") if strategy == "block" else (1, _group(weights, -1))
        )
        forms.append(Form(f"{kind}{bits}", block[1], weights.get("symmetric") is False))
        blocks.append(block)
    form = forms[0] if forms else None
    return Scheme(method, form, form, blocks=tuple(blocks))


_READERS: dict[str, Callable[[Mapping[str, Any]], Scheme]] = {
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda given: Scheme("mxfp4", None, Form("fp4", 32)),
    "at_load": _at_load,
}
