"""A video whose size is known before any frame is decoded, and of which only the chosen frames are kept."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
from PIL import Image

from tritium import values
from tritium.errors import InputError, unknown_name
from tritium.media.containers import check_seconds, opened, packets
from tritium.media.images import as_array, check_pixels, decode_image
from tritium.media.sources import is_file, read_file

MAX_FILE_FRAMES = 1 << 20
MAX_GIVEN_FRAMES = 2048
_SETTINGS = ("fps", "max_pixels")
_SAMPLED_FPS, _GIVEN_FPS = 2.0, 24.0
_DRIFT_SECONDS = 0.25  # from an even rate


class Video:
    """From a file, which is sampled; or from frames, which are all used. A dict may add settings to either."""

    def __init__(self, source: Any) -> None:
        settings = dict(source) if isinstance(source, Mapping) else {"video": source}
        for name in settings.keys() - {"video", *_SETTINGS}:
            raise unknown_name("key", name, ("video", *_SETTINGS))
        source, fps, most = (settings.get(name) for name in ("video", *_SETTINGS))
        fps = None if fps is None else values.number("fps", fps, 0.001, 1000)
        self.max_pixels = None if most is None else values.integer("max_pixels", most, 1)
        self.sampled_fps: float | None = None  # the frames to take from each second; None takes all
        self.data, self.given = b"", list[Image.Image]()
        if is_file(source):
            self.data, self.sampled_fps = read_file(source, "video"), fps or _SAMPLED_FPS
            self._measure()
        else:
            self._take(source, fps or _GIVEN_FPS)
        digest = sha256(repr((self.fps, self.sampled_fps, self.max_pixels, self.size)).encode())
        for content in map(Image.Image.tobytes, self.given) if self.given else [self.data]:
            digest.update(content)
        self.digest = digest.digest()

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """The indices ascend, and may repeat."""
        if self.given:
            yield from (self.given[i] for i in indices)
            return
        wanted, count = Counter(self.shown[list(indices)].tolist()), 0
        with opened(self.data, "video") as (file, stream):
            stream.thread_type = "SLICE"  # threads for whole frames swallow errors
            for count, frame in enumerate((each for packet in file.demux(stream) for each in packet.decode()), 1):
                if repeats := wanted.pop(count - 1, 0):
                    yield from [_upright(frame)] * repeats
                if not wanted:
                    return
            # A stream that was cut out of a longer one may begin with a few frames that cannot be shown.
            if count < self.stored * 0.9 - 1 or not count:
                raise InputError(f"the file is damaged: only {count} of its {self.stored} frames can be decoded")
            yield from [_upright(frame)] * wanted.total()

    def _measure(self) -> None:
        with opened(self.data, "video") as (file, stream):
            check_pixels(stream.width or 1, stream.height or 1)
            self.fps, stamps = float(stream.average_rate or stream.guessed_rate or _GIVEN_FPS), []
            for packet in packets(file, stream, self.data):
                stamps += [packet.pts] * bool(packet.size and not packet.is_discard)
                if len(stamps) > MAX_FILE_FRAMES:
                    raise InputError(f"it has more frames than the limit of {MAX_FILE_FRAMES:,}")
            times = np.sort(np.array(stamps, float)) * float(stream.time_base or 0)  # NaN where a frame has none
        self.stored, self.shown = len(times), np.arange(max(len(times), 1))
        # A screen recording stores a frame only when something moves. It stands for what a player shows at even times.
        if len(times) > 1 and np.abs((times := times - times[0]) - self.shown / self.fps).max() > _DRIFT_SECONDS:
            check_seconds(times[-1])
            self.fps = _GIVEN_FPS
            self.shown = times.searchsorted(np.arange(math.ceil(times[-1] * self.fps) + 1) / self.fps, "right") - 1
        self.count = len(self.shown)
        check_seconds(self.count / self.fps)
        (first,) = self.frames([0])
        self.size = first.size

    def _take(self, frames: Any, fps: float) -> None:
        if not isinstance(frames, list | tuple) and (frames := as_array(frames, "frames")).ndim != 4:
            raise InputError(f"an array must be [frames, height, width, channels], got shape {list(frames.shape)}")
        if not 0 < len(frames) <= MAX_GIVEN_FRAMES:
            raise InputError(f"it has {len(frames)} frames; the limit is 1 to {MAX_GIVEN_FRAMES}")
        self.given = [decode_image(read_file(each, "image") if is_file(each) else each) for each in frames]
        if len(sizes := {each.size for each in self.given}) > 1:
            raise InputError(f"its frames must have one size, got {sorted(sizes)[:4]}")
        self.count, self.fps, self.size = len(frames), fps, self.given[0].size


def _upright(frame: Any) -> Image.Image:
    check_pixels(frame.width, frame.height)
    has_alpha = frame.format.name == "pal8" or any(each.is_alpha for each in frame.format.components)
    image = decode_image(Image.fromarray(frame.to_ndarray(format="rgba"))) if has_alpha else frame.to_image()
    return image.rotate(frame.rotation, expand=True)
