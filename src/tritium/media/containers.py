"""Opens a video or audio file with PyAV, and tells a truncated file from a whole one."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tritium.errors import InputError

MAX_SECONDS = 4 * 3600
# Only these, because FFmpeg also reads playlists, which name other files and addresses.
_FORMATS = "mov,matroska,avi,flv,mpegts,mpeg,asf,gif,apng,ogg,wav,w64,aiff,caf,au,flac,mp3,aac,ac3,amr"
# FFmpeg estimates the duration of these formats from the file's size.
_FORMATS_WITHOUT_DURATION = ("aac", "ac3", "amr", "mp3")
# A whole file may be this much shorter than its declared duration, because encoders pad and trim.
_SLACK_SECONDS = 0.3
_UNKNOWN_RIFF_SIZE = 0x7FFF0000  # a size from here on stands for "unknown"
_XING_HEADER = re.compile(rb"(?:Xing|Info)\0\0\0.{5}(.{4})", re.DOTALL)  # its group is the stream's size in bytes


@contextmanager
def open_stream(data: bytes, kind: str) -> Iterator[tuple[Any, Any]]:
    """Give a file's container and its first stream of this kind, "video" or "audio".

    An error of FFmpeg's within the block becomes an `InputError`.
    """
    import av

    _check_riff_size(data)
    options = {"format_whitelist": _FORMATS}
    try:
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            streams = [stream for stream in container.streams if _can_decode(stream, kind)]
            if not streams:
                raise InputError(f"the file has no {kind} that can be decoded")
            check_seconds((container.duration or 0) / av.time_base)
            yield container, streams[0]
    except (av.FFmpegError, OSError) as error:
        noun = "an audio" if kind == "audio" else f"a {kind}"
        raise InputError(f"it is cut short, damaged or not {noun} file: {error.strerror}") from None


def check_seconds(seconds: float) -> None:
    """Refuse a video or audio of this duration if it is too long."""
    if seconds > MAX_SECONDS:
        raise InputError(f"it lasts {seconds:.0f} seconds; the limit is {MAX_SECONDS}")


def read_packets(container: Any, stream: Any, data: bytes) -> Iterator[Any]:
    """Yield a stream's packets. At their end, raise if the file declared a longer duration."""
    is_checked = _has_reliable_duration(container, data)
    stream_has_duration = stream.duration is not None  # otherwise the container's counts, and so do all its streams
    end_seconds = 0.0
    for packet in container.demux():
        if packet.pts is not None and (packet.stream is stream or not stream_has_duration):
            packet_end = (packet.pts + (packet.duration or 0)) * packet.time_base
            end_seconds = max(end_seconds, float(packet_end))
        if packet.stream is stream:
            if packet.is_corrupt and is_checked:
                raise InputError(f"the file is cut short or damaged at {end_seconds:.1f} seconds")
            yield packet

    if stream_has_duration:
        declared_seconds = float(stream.duration * stream.time_base)
    else:
        declared_seconds = (container.duration or 0) / 1e6
    frame_seconds = 1 / float(stream.guessed_rate or 1) if stream.type == "video" else 0
    if is_checked and end_seconds + _SLACK_SECONDS + frame_seconds < declared_seconds:
        raise InputError(f"the file is cut short: it has {end_seconds:.1f} of {declared_seconds:.1f} seconds")


def _check_riff_size(data: bytes) -> None:
    """Refuse a WAV or AVI file that is shorter than its header says."""
    if data[:4] != b"RIFF":
        return
    declared_bytes = int.from_bytes(data[4:8], "little") + 8
    if len(data) + 8 < declared_bytes < _UNKNOWN_RIFF_SIZE:  # some writers count the first 8 bytes twice
        raise InputError(f"the file is cut short: it has {len(data)} of {declared_bytes} bytes")


def _can_decode(stream: Any, kind: str) -> bool:
    """Return whether a stream is of this kind, has a decoder, and is not cover art."""
    if stream.type != kind or not stream.codec_context:
        return False
    is_cover_art = stream.disposition & stream.disposition.attached_pic
    return not is_cover_art


def _has_reliable_duration(container: Any, data: bytes) -> bool:
    """Return whether a file that ends before its declared duration must be truncated."""
    if container.format.name == "wav":  # its size has been checked instead
        return False
    if container.format.name not in _FORMATS_WITHOUT_DURATION:
        return True
    # A Xing header gives a duration, which counts if the header speaks for all of the file.
    header = _XING_HEADER.search(data[: 1 << 22])
    return header is not None and len(data) < header.start() + int.from_bytes(header[1])
