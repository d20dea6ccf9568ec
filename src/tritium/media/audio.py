"""Decodes audio to one channel of float32 samples at a model's sampling rate."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from tritium import values
from tritium.errors import InputError
from tritium.media.containers import check_seconds, open_stream, read_packets
from tritium.media.images import as_array

_MAX_AMPLITUDE = 16  # mixing and resampling overshoot 1; integers that were only cast go far beyond
_MAX_CHANNELS = 8
_HOPS_PER_SECOND = 50  # a hop is a short window whose energy is measured to find a pause
_PAUSE_HOPS = 10  # the length of a pause


def decode_audio(source: Any, rate: int) -> np.ndarray:
    """Return the samples [time] of audio at this sampling rate.

    `source` is a file's bytes, an array at that rate, `(array, rate)` or `{"array": ..., "sampling_rate": ...}`.
    """
    if isinstance(source, bytes):
        with open_stream(source, "audio") as (container, stream):
            packets = read_packets(container, stream, source)
            frames = _decode_packets(packets, is_mp3=container.format.name == "mp3")
            samples = _resample_to_mono(frames, rate)
    else:
        samples = _from_array(source, rate)
    if not len(samples):
        raise InputError("it has no samples")
    if not np.isfinite(samples).all():
        raise InputError("its samples must be finite")
    return samples


def split_at_pauses(samples: np.ndarray, max_samples: int, rate: int) -> list[np.ndarray]:
    """Cut audio into pieces of at most `max_samples`.

    Each piece ends at the quietest moment of its last third, so that few words are cut.
    """
    hop = rate // _HOPS_PER_SECOND
    search_start = max_samples * 2 // 3
    pieces = []
    while len(samples) > max_samples:
        num_hops = (max_samples - search_start) // hop
        last_third = samples[search_start : search_start + num_hops * hop]
        energies = np.square(last_third).reshape(-1, hop).sum(1)
        width = min(_PAUSE_HOPS, len(energies))
        pause_start = int(np.convolve(energies, np.ones(width), "valid").argmin())
        cut = search_start + (pause_start + width // 2) * hop
        pieces.append(samples[:cut])
        samples = samples[cut:]
    return [*pieces, samples]


def _decode_packets(packets: Iterable[Any], is_mp3: bool) -> Iterator[Any]:
    """Yield the frames of a stream's packets. In an MP3 file, about one packet in a hundred may fail to decode.

    Its tags and padding, also between two files that were joined, come as such packets.
    """
    import av

    failures = []
    num_packets = 0
    for packet in packets:
        num_packets += 1
        try:
            yield from packet.decode()
        except av.InvalidDataError as error:
            if not is_mp3:
                raise
            failures.append(error)
    if len(failures) > 1 + num_packets // 100:
        raise failures[0]


def _from_array(source: Any, rate: int) -> np.ndarray:
    """Return the mono samples at `rate` of an array, which may come with a sampling rate of its own."""
    source_rate: Any = rate
    if isinstance(source, Mapping):
        source_rate = source.get("sampling_rate")
        source = source.get("array")
    elif isinstance(source, tuple) and len(source) == 2:
        source, source_rate = source
    if isinstance(source_rate, float) and source_rate.is_integer():
        source_rate = int(source_rate)
    source_rate = values.integer("its sampling rate", source_rate, 1000, 768_000)

    samples = _to_mono_floats(as_array(source, "an array"))
    check_seconds(len(samples) / source_rate)
    if source_rate == rate or not len(samples):
        return samples

    import av

    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = source_rate
    return _resample_to_mono([frame], rate)


def _to_mono_floats(array: np.ndarray) -> np.ndarray:
    """Return the mean of an array's channels, from -1 to 1. Of two axes, the shorter one holds the channels."""
    if array.ndim > 2 or (array.ndim == 2 and not 0 < min(array.shape) <= _MAX_CHANNELS):
        raise InputError(f"an array must be samples in 1 to {_MAX_CHANNELS} channels, got shape {list(array.shape)}")
    if array.dtype.kind == "f":
        peak = np.abs(array).max(initial=0)
        if _MAX_AMPLITUDE < peak < np.inf:
            raise InputError(f"float samples must be from -1 to 1, got up to {peak:g}")
    elif array.dtype in (np.int16, np.int32):
        array = array / np.float32(-np.iinfo(array.dtype).min)
    else:
        raise InputError(f"samples must be floats from -1 to 1, int16 or int32, got {array.dtype}")
    if array.ndim == 2:
        array = array.mean(int(np.argmin(array.shape)))
    return array.astype(np.float32)


def _resample_to_mono(frames: Iterable[Any], rate: int) -> np.ndarray:
    """Return the samples [time] of PyAV frames at this rate, with their channels averaged."""
    pieces = [np.zeros(0, np.float32)]
    num_samples = 0
    for frame in _resample(frames, rate):
        # FFmpeg's own mix of two channels is 3 dB louder than their mean.
        pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(1))
        num_samples += frame.samples
        check_seconds(num_samples / rate)
    return np.concatenate(pieces)


def _resample(frames: Iterable[Any], rate: int) -> Iterator[Any]:
    """Yield float frames at this rate. A stream may change its format midway, and each run needs a new resampler."""
    import av

    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("flt", rate=rate)
        for frame in run:
            yield from resampler.resample(frame)
        yield from resampler.resample(None)  # this flushes it
