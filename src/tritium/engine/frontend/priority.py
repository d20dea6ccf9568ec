"""Turns the `priority` that a user gives into the scheduler's, in which the higher always goes first."""

from typing import Any

from tritium import values
from tritium.engine.config.options import MAX_PRIORITY, Options
from tritium.errors import InputError


def parse_priority(priority: Any, options: Options) -> int:
    """Check a request's priority. As in SGLang, a request that has none, and gets no default, goes after all others."""
    if priority is not None:
        priority = values.integer("priority", priority, -MAX_PRIORITY, MAX_PRIORITY)
    if not options.enable_priority_scheduling:
        if priority is not None and options.abort_on_priority_when_disabled:
            raise InputError("priority needs an engine with enable_priority_scheduling")
        return 0
    if priority is None:
        priority = options.default_priority_value
    if priority is None:
        return -MAX_PRIORITY - 1
    return -priority if options.schedule_low_priority_values_first else priority
