"""`Scheme`, the parsed `quantization_config` of a whole model, like vLLM's `QuantizationConfig`.

The config names the method, and the checkpoint's tensors say which modules it applies to. A `Form` is one weight's
quantisation type, such as int4 in groups of 128.
"""

import re
from collections.abc import Callable, Iterable
from itertools import combinations
from math import gcd
from typing import NamedTuple

from tritium.kernels.linear.quantised import Form
from tritium.models.weights.quantised_matrix import FP8Activations

AT_LOAD = "at_load"  # the method of the option `quantization`, for a checkpoint of floats
QUANTISATION_FIELDS = "quantization_config", "compression_config"  # the second is compressed-tensors' older name
# The prefixes that may precede our name for a module in a config's lists of modules.
_PREFIXES = "", "model.", "model.language_model.", "language_model.model."

NVFP4 = Form("fp4", 16, has_output_scales=True)
ACTIVATION_BLOCK_SIZE = 128
PER_TENSOR = FP8Activations("tensor", 1.0)  # a checkpoint's tensor gives the real scale
PER_TOKEN = FP8Activations("token")
PER_BLOCK = FP8Activations("block")


class ModuleSet(NamedTuple):
    """The modules that a config lists. There can be thousands, so plain names are kept in a set."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()
    entries: tuple[str, ...] = ()  # as the config has them

    @staticmethod
    def of(entries: Iterable[str]) -> "ModuleSet":
        """Parse a config's list. Each entry is a name, a name with `*`, or a regular expression after `re:`."""
        entries = tuple(entries)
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
        return ModuleSet(frozenset(names), tuple(patterns), entries)

    def renamed(self, rename: Callable[[str], str]) -> "ModuleSet":
        """Return a set that also has the names and globs as `rename` changes them. That takes the name of a tensor."""
        renamed = {rename(f"{entry}.").removesuffix(".") for entry in self.entries if not entry.startswith("re:")}
        return ModuleSet.of([*self.entries, *sorted(renamed.difference(self.entries))])

    def matches(self, module: str) -> bool:
        """Return whether the set has a module, with or without a prefix that checkpoints give its name."""
        return any(self._matches_path(prefix + module) for prefix in _PREFIXES)

    def _matches_path(self, path: str) -> bool:
        """Return whether a pattern matches the path, or a name is a run of whole parts of it."""
        parts = path.split(".")
        for start, end in combinations(range(len(parts) + 1), 2):
            if ".".join(parts[start:end]) in self.names:
                return True
        return any(pattern.match(path) for pattern in self.patterns)


class Rule(NamedTuple):
    """The quantisation of some modules that a config names, where a model mixes several kinds."""

    modules: ModuleSet
    form: Form
    fp8_activations: FP8Activations | None = None


class Scheme(NamedTuple):
    """A model's quantisation, in the same terms for every method."""

    method: str  # the config's `quant_method`, or AT_LOAD
    # These three count only where no quantised tensors are read: at load, and for random weights.
    dense: Form | None
    experts: Form | None
    skipped: ModuleSet = ModuleSet()
    fp8_activations: FP8Activations | None = None  # how the inputs of FP8 weights are rounded
    rules: tuple[Rule, ...] = ()  # the first that has a module replaces its form and its activations
    blocks: tuple[tuple[int, int], ...] = ()  # the numbers of rows and columns that may share a scale
    zero_offset: int = 0  # added to each stored zero point: 1 for GPTQ v1, which stores them less one

    @property
    def is_at_load(self) -> bool:
        return self.method == AT_LOAD

    @property
    def forms(self) -> list[Form]:
        """Every form that the config declares. There is none if only the KV cache is quantised."""
        declared = self.dense, self.experts, *(rule.form for rule in self.rules)
        return [form for form in dict.fromkeys(declared) if form is not None]

    @property
    def kinds(self) -> set[str]:
        return {form.kind for form in self.forms}

    @property
    def has_integer_weights(self) -> bool:
        return not self.kinds.isdisjoint(("int8", "int4"))

    @property
    def has_fp8_activations(self) -> bool:
        """Whether the config declares FP8 activations for any FP8 weights."""
        has_fp8_weights = any(form and form.kind == "fp8" for form in (self.dense, self.experts))
        return bool(has_fp8_weights and self.fp8_activations) or any(rule.fp8_activations for rule in self.rules)

    def __str__(self) -> str:
        return f"{self.method.replace('_', ' ')} {' + '.join(map(str, self.forms)) or 'for the KV cache'}"

    def renamed(self, rename: Callable[[str], str]) -> "Scheme":
        """Return a scheme that also knows modules by a family's own names. `rename` is the family's `own_name`."""
        rules = tuple(rule._replace(modules=rule.modules.renamed(rename)) for rule in self.rules)
        return self._replace(skipped=self.skipped.renamed(rename), rules=rules)

    def rule(self, module: str) -> Rule | None:
        """Return the rule that names a module, if one does."""
        return next((rule for rule in self.rules if rule.modules.matches(module)), None)

    def form(self, module: str, num_inputs: int, is_expert: bool) -> Form | None:
        """Return the form of a module's weight, or None if the scheme leaves it unquantised."""
        form = self._declared_form(module, is_expert)
        if form is None:
            return None
        group_size = form.group
        if self.is_at_load and group_size:
            group_size = gcd(group_size, num_inputs)  # rounding needs whole groups
        return form._replace(group=group_size if group_size < num_inputs else 0)

    def activations(self, module: str, is_expert: bool) -> FP8Activations | None:
        """Return how a module's inputs are rounded, going by the config alone. Only FP8 weights have an answer."""
        form = self._declared_form(module, is_expert)
        return self.activations_if_fp8(module) if form is not None and form.kind == "fp8" else None

    def activations_if_fp8(self, module: str) -> FP8Activations | None:
        """Return how the inputs are rounded of a module whose weight is known to be FP8."""
        return (self.rule(module) or self).fp8_activations

    def shared_experts_are_like_routed(self) -> bool:
        """Return whether both kinds of expert have one form, going by the typical names of a typical layer."""
        mlp = "layers.9.mlp"
        shared_names = f"{mlp}.shared_expert.up_proj", f"{mlp}.shared_experts.up_proj"
        ruled_names = [name for name in shared_names if self.rule(name)]
        routed_form = self._declared_form(f"{mlp}.experts.0.up_proj", True)
        return all(self._declared_form(name, False) == routed_form for name in ruled_names or shared_names)

    def _declared_form(self, module: str, is_expert: bool) -> Form | None:
        if self.skipped.matches(module):
            return None
        rule = self.rule(module)
        if rule is not None:
            return rule.form
        return self.experts if is_expert else self.dense
