"""The check that every value of every axis of a tuning space gives the right answer.

An axis is one tuning parameter, such as a block size, and a configuration has one value of each axis.
"""

import math
from collections.abc import Hashable
from copy import deepcopy
from typing import Any

import torch

from tritium.kernels.runtime.binding import Binding
from tritium.kernels.runtime.registry import Config, Implementation, Op, Space
from tritium.kernels.runtime.target import INTERPRETER
from tritium.perf.check.calls import launches
from tritium.perf.check.diagnosis import right_outcomes
from tritium.perf.check.faults import Fault, Kind
from tritium.perf.check.findings import TooCostly
from tritium.perf.check.trials import Case, Outcome, attempt, configured

_CHECK_BUDGET = 60_000  # units of `Findings.work`, about 20,000 of which take a second
_SMALL_SPACE = 8  # a space of up to this many configurations is tried whole


def covering(space: Space) -> list[Config]:
    """Return a few configurations in which every value of every axis occurs at least once.

    The axes are staggered, so that of two block sizes with the same values, each is sometimes the larger. A
    combination that breaks a constraint gives way to the nearest ones that do not.
    """
    allowed = list(space)
    if len(allowed) <= _SMALL_SPACE:
        return allowed
    lengths = [len(values) for values in space.axes.values()]
    staggered: list[Config] = [
        {
            name: values[(config_index + axis_index) % len(values)]
            for axis_index, (name, values) in enumerate(space.axes.items())
        }
        for config_index in range(max(lengths))
    ]
    configs = [config for config in staggered if space.allows(config)]
    for combination in staggered:
        for name, value in combination.items():
            is_covered = any(config[name] == value for config in configs)
            if not is_covered and (nearest := _nearest_with(space, combination, name, value)):
                configs.append(nearest)
    return configs


def _nearest_with(space: Space, base: Config, name: str, value: int) -> Config | None:
    """Return the allowed configuration with this value that is most like `base`, or None if none has the value."""
    changed = {**base, name: value}
    if space.allows(changed):
        return changed
    with_value = [config for config in space if config[name] == value]
    return min(with_value, key=lambda config: len(config.items() - base.items()), default=None)


def check_configurations(op: Op, implementation: Implementation, dtype: torch.dtype) -> str:
    """Run every value of every axis of the implementation's space, and return a note on what ran."""
    assert implementation.space
    outcomes = right_outcomes(op, implementation, dtype)
    if not outcomes:
        return "no sample is of a size that it runs"
    for outcome in outcomes:
        sample = outcome.case.sample
        default = implementation.configure(INTERPRETER, *sample.args[: op.required])
        if not implementation.space.allows(default):
            raise Fault(Kind.CONFIGURATION, f"the default, {_text(default)}, breaks a constraint on {sample.name}")
    # The samples with the most work come first: they are the likeliest to span several blocks.
    outcomes.sort(key=lambda outcome: -outcome.findings.work)
    trials = [ConfigurationTrials(outcome.case, implementation) for outcome in outcomes]
    note = run_round_robin(trials, covering(implementation.space), _CHECK_BUDGET)

    # Neither the budget nor a combination that is refused may hide a value.
    values = [(name, value) for name, axis in implementation.axes.items() for value in axis]
    for name, value in values:
        if any((name, value) in trial.covered for trial in trials):
            continue
        for trial in reversed(trials):
            config = _nearest_with(implementation.space, trial.default, name, value)
            if config is None:
                raise Fault(Kind.CONFIGURATION, f"the space's constraints allow {name}={value} in no configuration")
            refusal = trial.run(config)
            if not refusal:
                break
        else:
            raise Fault(Kind.CONFIGURATION, f"{name}={value} runs on no sample: {refusal}")
    return f"{len(values)} values of {len(implementation.axes)} axes; {note}"


def run_round_robin(trials: list["ConfigurationTrials"], configs: list[Config], budget: float) -> str:
    """Run each case with each configuration until the budget is spent, and return a note on how many pairs ran.

    Each round gives every case a different configuration, so that an early stop still covers many of both.
    """
    pairs = [
        (trial, configs[(trial_index + round_index) % len(configs)])
        for round_index in range(len(configs))
        for trial_index, trial in enumerate(trials)
    ]
    num_done = 0
    for trial, config in pairs:
        if num_done >= len(configs) and sum(trial.work for trial in trials) > budget:
            break
        trial.run(config)
        num_done += 1
    return f"{num_done} of {len(pairs)} pairs of a sample and a configuration"


class ConfigurationTrials:
    """Tries other configurations on a case that the default one gets right."""

    def __init__(self, case: Case, implementation: Implementation, budget: float = math.inf) -> None:
        self.case = case
        self.implementation = implementation
        self.budget = budget
        self.default = implementation.configure(INTERPRETER, *case.sample.args[: case.op.required])
        self.seen_effects = {self._effect(self.default)}
        self.covered = set(self.default.items())  # the (axis, value) pairs that have given right results
        self.outcomes: list[Outcome] = []
        self.work = 0.0

    def run(self, config: Config) -> Exception | None:
        """Run a configuration, and raise a `Fault` if its results are wrong.

        An implementation may refuse a configuration for a case, as `tritium tune` allows. Its exception is then
        returned.
        """
        try:
            effect = self._effect(config)
            if effect in self.seen_effects:
                self.covered |= set(config.items())
                return None
            outcome = self._attempt(config)
        except Fault as fault:
            raise Fault(fault.kind, f"with {_text(config)}, {fault.detail}") from None
        except TooCostly as refusal:
            self.work += self.budget
            return refusal
        except Exception as refusal:
            return refusal
        if outcome.mismatch:
            blamed = _text(self._blame(config))
            raise Fault(Kind.CONFIGURATION, f"the default is right, but not {blamed}, on {outcome.mismatch}")
        self.seen_effects.add(effect)
        self.covered |= set(config.items())
        self.work += outcome.findings.work
        self.outcomes.append(outcome)
        return None

    def _attempt(self, config: Config) -> Outcome:
        return attempt(self.case, configured(self.implementation, config), self.budget)

    def _effect(self, config: Config) -> Hashable:
        """Return what the interpreter would see of a configuration, which leaves out options like `num_warps`."""
        binding = Binding(self.case.op, configured(self.implementation, config), INTERPRETER)
        kernel_launches = launches(binding, deepcopy(self.case.sample)) if self.implementation.source.kernels else []
        options = {
            name for launch in kernel_launches for name in launch.constants if name not in launch.kernel.arg_names
        }
        facts: list[Any] = [{name: value for name, value in sorted(config.items()) if name not in options}]
        for launch in kernel_launches:
            arguments = dict(zip(launch.kernel.arg_names, launch.args, strict=False)) | launch.constants
            numbers = {name: value for name, value in arguments.items() if isinstance(value, int | float)}
            facts.append((launch.grid, [pair for pair in sorted(numbers.items()) if pair[0] not in options]))
        return repr(facts)

    def _blame(self, config: Config) -> Config:
        """Return the part of a wrong configuration that causes the mismatch, by resetting one value at a time."""
        blamed = {name: value for name, value in config.items() if value != self.default.get(name)}
        for name in list(blamed):
            rest = {other: value for other, value in blamed.items() if other != name}
            milder = {**self.default, **rest}
            if self.implementation.space and not self.implementation.space.allows(milder):
                continue
            try:
                if self._attempt(milder).mismatch:
                    blamed = rest
            except Exception:  # this combination does not run, so the value stays among the suspects
                continue
        return blamed


def _text(config: Config) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())
