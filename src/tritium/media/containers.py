"""Opens a video or sound file with PyAV, and tells a cut one from a whole one."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tritium.errors import InputError

MAX_SECONDS = 4 * 3600
# FFmpeg also reads playlists, which name other files and addresses.
_FORMATS = "mov,matroska,avi,flv,mpegts,mpeg,asf,gif,apng,ogg,wav,w64,aiff,caf,au,flac,mp3,aac,ac3,amr"
# What may be missing from a declared duration: encoders pad and trim.
_SLACK_SECONDS = 0.3


@contextmanager
def opened(data: bytes, kind: str) -> Iterator[tuple[Any, Any]]:
    """The container and its first stream of this kind, "video" or "audio"."""
    import av

    declared = int.from_bytes(data[4:8], "little") + 8
    # Some writers count the first 8 bytes twice, and a larger size stands for "unknown".
    if data[:4] == b"RIFF" and len(data) + 8 < declared < 0x7FFF0000:
        raise InputError(f"the file is cut short: it has {len(data)} of {declared} bytes")
    try:
        with av.open(io.BytesIO(data), "r", options={"format_whitelist": _FORMATS}, metadata_errors="ignore") as file:
            streams = [each for each in file.streams if each.type == kind and each.codec_context]
            if not (streams := [each for each in streams if not each.disposition & each.disposition.attached_pic]):
                raise InputError(f"the file has no {kind} that can be decoded")
            check_seconds((file.duration or 0) / av.time_base)
            yield file, streams[0]
    except (av.FFmpegError, OSError) as error:
        noun = "sound" if kind == "audio" else kind
        raise InputError(f"it is cut short, damaged or not a {noun} file: {error.strerror}") from None


def check_seconds(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise InputError(f"it lasts {seconds:.0f} seconds; the limit is {MAX_SECONDS}")


def packets(file: Any, stream: Any, data: bytes) -> Iterator[Any]:
    """The stream's packets. At their end it raises if the file promised more."""
    # These formats' durations are guessed from the file's size, unless a Xing header speaks for all of the file.
    header = re.search(rb"(?:Xing|Info)\0\0\0.{5}(.{4})", data[: 1 << 22], re.DOTALL)
    is_promised = header is not None and len(data) < header.start() + int.from_bytes(header[1])
    is_guessed = file.format.name in ("aac", "ac3", "amr", "mp3") and not is_promised
    end, has_own = 0.0, stream.duration is not None
    for packet in file.demux():
        if packet.pts is not None and (packet.stream is stream or not has_own):
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            if packet.is_corrupt and not is_guessed and file.format.name != "wav":
                raise InputError(f"the file is cut short or damaged at {end:.1f} seconds")
            yield packet
    declared = float(stream.duration * stream.time_base) if has_own else (file.duration or 0) / 1e6
    frame = 1 / float(stream.guessed_rate or 1) if stream.type == "video" else 0
    if end + _SLACK_SECONDS + frame < declared and not is_guessed and file.format.name != "wav":
        raise InputError(f"the file is cut short: it has {end:.1f} of {declared:.1f} seconds")
