"""`Scheme`, the parsed `quantization_config` of a whole model, like vLLM's `QuantizationConfig`.

The config names the method, and the checkpoint's tensors say which modules it applies to. A `Form` is one weight's
quantisation type, such as int4 in groups of 128.
"""

import re
from collections.abc import Iterable
from itertools import combinations
from math import gcd
from typing import NamedTuple

from tritium.kernels.linear.quantised import Form

AT_LOAD = "at_load"  # the method of the option `quantization`, for a checkpoint of floats
QUANTISATION_FIELDS = "quantization_config", "compression_config"  # the second is compressed-tensors' older name
# The prefixes that may precede our name for a module in a config's list of skipped modules.
_PREFIXES = "", "model.", "model.language_model.", "language_model.model."


class SkippedModules(NamedTuple):
    """The modules that a config leaves unquantised. There can be hundreds, so plain names are kept in a set."""

    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()

    @staticmethod
    def of(entries: Iterable[str]) -> "SkippedModules":
        """Parse a config's list. Each entry is a name, a name with `*`, or a regular expression after `re:`."""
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
    """A model's quantisation, in the same terms for every method."""

    method: str  # the config's `quant_method`, or AT_LOAD
    # These three count only where no quantised tensors are read: at load, and for random weights.
    dense: Form | None
    experts: Form | None
    skipped: SkippedModules = SkippedModules()
    blocks: tuple[tuple[int, int], ...] = ()  # the numbers of rows and columns that may share a scale
    zero_offset: int = 0  # added to each stored zero point: 1 for GPTQ v1, which stores them less one

    @property
    def is_at_load(self) -> bool:
        return self.method == AT_LOAD

    def __str__(self) -> str:
        return f"{self.method.replace('_', ' ')} {self.dense or self.experts}"

    def form(self, module: str, num_inputs: int, is_expert: bool) -> Form | None:
        """Return the form of a module's weight, or None if the scheme leaves it unquantised."""
        form = self.experts if is_expert else self.dense
        if form is None or any(self.skipped.matches(prefix + module) for prefix in _PREFIXES):
            return None
        group_size = form.group
        if self.is_at_load and group_size:
            group_size = gcd(group_size, num_inputs)  # rounding needs whole groups
        return form._replace(group=group_size if group_size < num_inputs else 0)
