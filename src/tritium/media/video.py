"""A video whose length and size are known before it is decoded, and of which only the chosen frames are kept."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from PIL import Image

from tritium import values
from tritium.errors import InputError, unknown_name
from tritium.media.containers import check_seconds, open_stream, read_packets
from tritium.media.images import as_array, check_pixels, decode_image
from tritium.media.sources import is_file, read_file

MAX_FILE_FRAMES = 1 << 20
MAX_LISTED_FRAMES = 2048
_KEYS = ("video", "fps", "max_pixels")
_DEFAULT_SAMPLED_FPS = 2.0
_ASSUMED_FPS = 24.0  # the rate of a list of frames, and of a file whose frame rate varies
_MAX_DRIFT_SECONDS = 0.25  # how far a frame may be from where a constant rate would put it


class Video:
    """A video from a file, whose frames are sampled, or from a list or array of frames, which are all used.

    The source may also be a dict with either under `video`, and the settings `fps` and `max_pixels`.
    """

    count: int  # the number of frames, at a constant rate of `fps`
    fps: float
    size: tuple[int, int]  # width and height
    sampled_fps: float | None  # the frames to take from each second; None takes all
    max_pixels: int | None  # in a frame after resizing
    digest: bytes  # SHA-256 of the content and the settings

    def __init__(self, source: Any) -> None:
        settings = dict(source) if isinstance(source, Mapping) else {"video": source}
        for name in settings.keys() - set(_KEYS):
            raise unknown_name("key", name, _KEYS)
        source = settings.get("video")
        fps = settings.get("fps")
        if fps is not None:
            fps = values.number("fps", fps, 0.001, 1000)
        max_pixels = settings.get("max_pixels")
        self.max_pixels = None if max_pixels is None else values.integer("max_pixels", max_pixels, 1)

        self._file = b""
        self._listed_frames: list[Image.Image] = []
        if is_file(source):
            self._file = read_file(source, "video")
            self.sampled_fps = fps or _DEFAULT_SAMPLED_FPS
            self._measure_file()
        else:
            self.sampled_fps = None
            self._read_listed_frames(source, fps or _ASSUMED_FPS)

        digest = sha256(repr((self.fps, self.sampled_fps, self.max_pixels, self.size)).encode())
        digest.update(self._file)
        for frame in self._listed_frames:
            digest.update(frame.tobytes())
        self.digest = digest.digest()

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """Yield the upright RGB frames at these indices, which ascend and may repeat."""
        if self._listed_frames:
            yield from (self._listed_frames[index] for index in indices)
            return
        repeats = Counter(self._stored_index[list(indices)].tolist())  # how often to yield each stored frame
        num_decoded = 0
        with open_stream(self._file, "video") as (container, stream):
            stream.thread_type = "SLICE"  # threads for whole frames swallow errors
            for packet in container.demux(stream):
                for frame in packet.decode():
                    if num_decoded in repeats:
                        yield from [_to_image(frame)] * repeats.pop(num_decoded)
                    num_decoded += 1
                    if not repeats:
                        return
            # A stream that was cut out of a longer one may begin with a few frames that cannot be shown.
            if num_decoded < self._num_stored * 0.9 - 1 or not num_decoded:
                raise InputError(
                    f"the file is damaged: only {num_decoded} of its {self._num_stored} frames can be decoded"
                )
            yield from [_to_image(frame)] * repeats.total()

    def _measure_file(self) -> None:
        """Find the file's rate and length from its packets, and its size from its first frame."""
        with open_stream(self._file, "video") as (container, stream):
            check_pixels(stream.width or 1, stream.height or 1)
            self.fps = float(stream.average_rate or stream.guessed_rate or _ASSUMED_FPS)
            times = _frame_times(container, stream, self._file)
        self._num_stored = len(times)
        self._stored_index = np.arange(max(len(times), 1))  # which stored frame shows at each of the even times

        # A screen recording stores a frame only when something moves. It stands for what a player shows at even times.
        if len(times) > 1:
            times = times - times[0]
            drift = np.abs(times - self._stored_index / self.fps).max()
            if drift > _MAX_DRIFT_SECONDS:
                check_seconds(times[-1])
                self.fps = _ASSUMED_FPS
                even_times = np.arange(math.ceil(times[-1] * self.fps) + 1) / self.fps
                self._stored_index = times.searchsorted(even_times, "right") - 1

        self.count = len(self._stored_index)
        check_seconds(self.count / self.fps)
        (first_frame,) = self.frames([0])
        self.size = first_frame.size

    def _read_listed_frames(self, frames: Any, fps: float) -> None:
        """Decode a list of images, or an array [frames, height, width, channels]."""
        if not isinstance(frames, list | tuple):
            frames = as_array(frames, "frames")
            if frames.ndim != 4:
                raise InputError(f"an array must be [frames, height, width, channels], got shape {list(frames.shape)}")
        if not 0 < len(frames) <= MAX_LISTED_FRAMES:
            raise InputError(f"it has {len(frames)} frames; the limit is 1 to {MAX_LISTED_FRAMES}")
        for frame in frames:
            source = read_file(frame, "image") if is_file(frame) else frame
            self._listed_frames.append(decode_image(source))
        sizes = {frame.size for frame in self._listed_frames}
        if len(sizes) > 1:
            raise InputError(f"its frames must have one size, got {sorted(sizes)[:4]}")
        self.count = len(frames)
        self.fps = fps
        (self.size,) = sizes


def _frame_times(container: Any, stream: Any, data: bytes) -> np.ndarray:
    """Return the second at which each stored frame shows, ascending. It is NaN for a frame without a timestamp."""
    timestamps = []
    for packet in read_packets(container, stream, data):
        if packet.size and not packet.is_discard:
            timestamps.append(packet.pts)
        if len(timestamps) > MAX_FILE_FRAMES:
            raise InputError(f"it has more frames than the limit of {MAX_FILE_FRAMES:,}")
    return np.sort(np.array(timestamps, float)) * float(stream.time_base or 0)


def _to_image(frame: Any) -> Image.Image:
    """Return a decoded frame as an upright RGB image, on white where it is transparent."""
    check_pixels(frame.width, frame.height)
    has_alpha = frame.format.name == "pal8" or any(component.is_alpha for component in frame.format.components)
    image = decode_image(Image.fromarray(frame.to_ndarray(format="rgba"))) if has_alpha else frame.to_image()
    return image.rotate(frame.rotation, expand=True)
