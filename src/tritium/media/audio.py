"""Sound as one channel of float32 samples at a model's rate."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from tritium import values
from tritium.errors import InputError
from tritium.media.containers import check_seconds, opened, packets
from tritium.media.images import as_array

_LOUDEST = 16  # mixing and resampling overshoot 1; integers that were only cast go far beyond


def decode_audio(source: Any, rate: int) -> np.ndarray:
    """From a file's bytes; an array at that rate; or (array, rate), also as {"array": ..., "sampling_rate": ...}."""
    if isinstance(source, bytes):
        with opened(source, "audio") as (file, stream):
            samples = _resampled(_decoded(packets(file, stream, source), file.format.name == "mp3"), rate)
    else:
        samples = _from_array(source, rate)
    if not len(samples):
        raise InputError("it has no samples")
    if not np.isfinite(samples).all():
        raise InputError("its samples must be finite")
    return samples


def _decoded(stream: Iterable[Any], is_mp3: bool) -> Iterator[Any]:
    """Tags and padding in an MP3 file, or between two that were joined, come as packets that do not decode."""
    import av

    failures, count = [], 0
    for count, packet in enumerate(stream, 1):  # noqa: B007
        try:
            yield from packet.decode()
        except av.InvalidDataError as error:
            if not is_mp3:
                raise
            failures.append(error)
    if len(failures) > 1 + count // 100:
        raise failures[0]


def _from_array(source: Any, rate: int) -> np.ndarray:
    own_rate: Any = rate
    if isinstance(source, Mapping):
        source, own_rate = source.get("array"), source.get("sampling_rate")
    elif isinstance(source, tuple) and len(source) == 2:
        source, own_rate = source
    own_rate = int(own_rate) if isinstance(own_rate, float) and own_rate.is_integer() else own_rate
    own_rate, array = values.integer("its sampling rate", own_rate, 1000, 768_000), as_array(source, "an array")
    if array.ndim > 2 or (array.ndim == 2 and not 0 < min(array.shape) <= 8):
        raise InputError(f"an array must be samples in 1 to 8 channels, got shape {list(array.shape)}")
    if array.dtype.kind != "f":
        if array.dtype not in (np.int16, np.int32):
            raise InputError(f"samples must be floats from -1 to 1, int16 or int32, got {array.dtype}")
        array = array / np.float32(-np.iinfo(array.dtype).min)
    elif _LOUDEST < np.abs(array).max(initial=0) < np.inf:
        raise InputError(f"float samples must be from -1 to 1, got up to {np.abs(array).max():g}")
    samples = (array.mean(int(np.argmin(array.shape))) if array.ndim == 2 else array).astype(np.float32)
    check_seconds(len(samples) / own_rate)
    if own_rate == rate or not len(samples):
        return samples
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = own_rate
    return _resampled([frame], rate)


def _resampled(frames: Iterable[Any], rate: int) -> np.ndarray:
    pieces, count = [np.zeros(0, np.float32)], 0
    for frame in _at_rate(frames, rate):
        # FFmpeg's own mix of two channels is 3 dB louder than their mean.
        pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
        check_seconds((count := count + frame.samples) / rate)
    return np.concatenate(pieces)


def _at_rate(frames: Iterable[Any], rate: int) -> Iterator[Any]:
    import av

    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in alike:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)


def split_at_pauses(samples: np.ndarray, most: int, rate: int) -> list[np.ndarray]:
    """Pieces of at most `most` samples. Each ends at the quietest moment of its last third, so few words are cut."""
    pieces, hop = [], rate // 50
    while len(samples) > most:
        first = most * 2 // 3
        energies = np.square(samples[first : first + (most - first) // hop * hop]).reshape(-1, hop).sum(1)
        width = min(10, len(energies))
        stop = first + (int(np.convolve(energies, np.ones(width), "valid").argmin()) + width // 2) * hop
        pieces.append(samples[:stop])
        samples = samples[stop:]
    return [*pieces, samples]
