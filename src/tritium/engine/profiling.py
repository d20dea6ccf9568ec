"""Profiles of a running engine: their arguments, and when they begin and end. Each device records its own trace."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tritium import values
from tritium.engine.core.engine_core import Alarm, EngineCore
from tritium.engine.worker.profiler import ProfileSettings
from tritium.errors import EngineError, InputError, unknown_name

_ACTIVITIES = ("CPU", "GPU", "MEM")
_MAX_STEP = 2**62

_log = logging.getLogger("tritium")


class ProfileRequest(NamedTuple):
    """The checked arguments of `Engine.start_profile`."""

    settings: ProfileSettings
    start_step: int  # it begins once the engine has launched so many steps since its start
    num_steps: int | None  # None records until it is stopped


def default_profile_folder() -> Path:
    """Return the folder for traces in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tritium", "profiles").expanduser()


def parse_profile_request(
    output_dir: Any,
    start_step: Any,
    num_steps: Any,
    activities: Any,
    with_stack: Any,
    record_shapes: Any,
    profile_prefix: Any,
) -> ProfileRequest:
    """Check the arguments of `Engine.start_profile`, and give the profile a name."""
    if isinstance(output_dir, os.PathLike):
        output_dir = os.fspath(output_dir)
    if output_dir is None:
        folder = default_profile_folder()
    elif "\0" in values.text("output_dir", output_dir):
        raise InputError("output_dir has a null character")
    else:
        folder = Path(os.path.expanduser(output_dir))

    name = datetime.now().strftime("%Y%m%d-%H%M%S.%f")
    if profile_prefix:
        if not re.fullmatch(r"\w[\w.-]{0,99}", values.text("profile_prefix", profile_prefix), re.ASCII):
            raise InputError("profile_prefix is a name of at most 100 letters, digits, dots, dashes and underscores")
        name = f"{profile_prefix}-{name}"

    activities = activities or ["CPU", "GPU"]
    if isinstance(activities, str) or not isinstance(activities, Sequence):
        raise InputError(f"activities must be a list of {', '.join(_ACTIVITIES)}")
    for activity in activities:
        if activity not in _ACTIVITIES:
            raise unknown_name("activity", str(activity)[:100], _ACTIVITIES, suggest=False)

    settings = ProfileSettings(
        folder=str(folder.absolute()),
        name=name,
        activities=list(activities),
        with_stack=values.flag("with_stack", with_stack),
        record_shapes=values.flag("record_shapes", record_shapes),
    )
    start_step = 0 if start_step is None else values.integer("start_step", start_step, 0, _MAX_STEP)
    num_steps = None if num_steps is None else values.integer("num_steps", num_steps, 1, _MAX_STEP)
    return ProfileRequest(settings, start_step, num_steps)


class Profiling:
    """The one profile that an engine may have at a time. Only the core's thread uses it, between two steps.

    `switch_profilers` calls `DeviceProfiler.switch` on each device, and returns their answers.
    """

    def __init__(self, switch_profilers: Callable[[ProfileSettings | None], list[str | None]]) -> None:
        self.switch_profilers = switch_profilers
        self.request: ProfileRequest | None = None  # the profile that records, or waits for its first step
        self.is_recording = False
        self.written_files: list[str] = []  # of a profile that has ended by itself, until `stop` returns them

    def start(self, request: ProfileRequest, core: EngineCore) -> None:
        """Begin a profile now, or at its `start_step`."""
        if self.request:
            raise InputError("a profile has been started already; stop it first")
        self.request = request
        self.written_files = []
        if request.start_step > core.steps:
            core.alarm = Alarm(request.start_step, partial(_log_failure, self._begin))
        else:
            self._begin(core)

    def stop(self, core: EngineCore) -> list[str]:
        """End the profile, and return its files. One that has not reached its `start_step` has none."""
        if not self.request and not self.written_files:
            raise InputError("no profile has been started")
        self._end(core)
        files = self.written_files
        self.written_files = []
        return files

    def close(self) -> None:
        """Write what has been recorded, if the engine ends during a profile and its devices still answer."""
        with suppress(EngineError, InputError):
            self._write_traces()

    def _begin(self, core: EngineCore) -> None:
        assert self.request
        core.drain()
        failure = _first_failure(self.switch_profilers(self.request.settings))
        if failure:
            self.switch_profilers(None)
            self.request = None
            raise InputError(f"the profile cannot start: {failure}")
        self.is_recording = True
        if self.request.num_steps:
            core.alarm = Alarm(core.steps + self.request.num_steps, partial(_log_failure, self._end))
        _log.info("profiling from step %d on", core.steps)

    def _end(self, core: EngineCore) -> None:
        core.alarm = None
        core.drain()
        self._write_traces()

    def _write_traces(self) -> None:
        request = self.request
        self.request = None
        if not request or not self.is_recording:
            return
        self.is_recording = False
        answers = self.switch_profilers(None)
        if failure := _first_failure(answers):
            raise InputError(f"the profile cannot be written: {failure}")
        self.written_files = [str(request.settings.trace_path(rank)) for rank in range(len(answers))]
        _log.info("the profile is in %s", ", ".join(map(ascii, self.written_files)))


def _first_failure(answers: list[str | None]) -> str | None:
    return next((answer for answer in answers if answer), None)


def _log_failure(action: Callable[[EngineCore], None], core: EngineCore) -> None:
    """Run an action that no caller waits for."""
    try:
        action(core)
    except InputError as error:
        _log.error("%s", error)
