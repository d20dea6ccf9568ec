"""Records one device's steps with torch.profiler, and writes them as a trace that Perfetto opens."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity


class ProfileSettings(NamedTuple):
    """What a profile records, and where it goes."""

    folder: str
    name: str
    activities: list[str]  # of CPU, GPU and MEM
    with_stack: bool
    record_shapes: bool

    def trace_path(self, rank: int) -> Path:
        """Return the file that a rank writes, on its own machine."""
        return Path(self.folder, f"{self.name}-rank-{rank}.trace.json.gz")


class DeviceProfiler:
    """The profiler of one rank. torch records the ops of the thread that starts it, so use it where the steps run."""

    def __init__(self, device: torch.device, rank: int) -> None:
        self.device = device
        self.rank = rank
        self._running: tuple[torch.profiler.profile, Path] | None = None

    def switch(self, settings: ProfileSettings | None) -> str | None:
        """Start recording with these settings or, with None, stop and write the trace. Return any failure's cause."""
        try:
            if settings:
                self._start(settings)
            else:
                self._stop()
        except (OSError, RuntimeError) as error:  # serving goes on without the profile
            return str(error)
        return None

    def _start(self, settings: ProfileSettings) -> None:
        if torch.autograd.profiler._is_profiler_enabled:
            raise RuntimeError("torch's profiler is in use, and a process has only one")
        path = settings.trace_path(self.rank)
        path.parent.mkdir(parents=True, exist_ok=True)

        records_gpu = "GPU" in settings.activities and self.device.type == "cuda"
        records_memory = "MEM" in settings.activities
        activities = [ProfilerActivity.CUDA] if records_gpu else []
        if "CPU" in settings.activities or records_memory or not records_gpu:
            activities.append(ProfilerActivity.CPU)
        profile = torch.profiler.profile(
            activities=activities,
            with_stack=settings.with_stack,
            record_shapes=settings.record_shapes,
            profile_memory=records_memory,
        )
        profile.start()
        self._running = (profile, path)

    def _stop(self) -> None:
        if self._running is None:
            return
        profile, path = self._running
        self._running = None
        profile.stop()
        profile.export_chrome_trace(str(path))
