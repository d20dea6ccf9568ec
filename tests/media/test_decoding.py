"""Files as people have them, and as they should not be."""

import base64
import io
import struct
import threading
import zlib
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from support.media import RATE, picture, sound, sound_file, video_file
from tritium import InputError
from tritium.engine.frontend.prompt.conversation import split_messages
from tritium.media import containers, sources
from tritium.media.audio import decode_audio
from tritium.media.images import decode_image
from tritium.media.sources import read_file
from tritium.media.video import Video

COLOUR, GREY = picture(0), picture(0).convert("L")


def saved(image, format="PNG", **settings):
    image.save(data := io.BytesIO(), format, **settings)
    return data.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(COLOUR.rotate(90, expand=True), "JPEG", exif=exif, quality=98, subsampling=0)


def distance(got, expected):
    return np.abs(np.asarray(got, float) - np.asarray(expected.convert("RGB"), float)).max()


@pytest.mark.parametrize(
    ("source", "expected", "tolerance"),
    [
        (turned(), COLOUR, 8),
        (Image.open(io.BytesIO(turned())), COLOUR, 8),
        (saved(COLOUR.convert("CMYK"), "JPEG", quality=98), COLOUR, 8),
        (saved(COLOUR, "WEBP", lossless=True), COLOUR, 0),
        (saved(COLOUR, "TIFF"), COLOUR, 0),
        (saved(GREY), GREY, 0),
        (saved(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY, 0),
        (saved(Image.new("RGBA", (3, 2), (0, 0, 0, 0))), Image.new("RGB", (3, 2), "white"), 0),
        (saved(Image.new("LA", (3, 2), (0, 128))), Image.new("L", (3, 2), 127), 0),
        (saved(Image.new("P", (3, 2), 0), "GIF", transparency=0), Image.new("RGB", (3, 2), "white"), 0),
        (np.asarray(COLOUR), COLOUR, 0),
        (np.asarray(COLOUR).astype(float), COLOUR, 0),
        (np.asarray(GREY)[..., None], GREY, 0),
        (torch.tensor(np.asarray(COLOUR)).permute(2, 0, 1) / 255, COLOUR, 0),
    ],
    ids=lambda value: "",
)
def test_a_picture_is_what_a_person_sees(source, expected, tolerance):
    assert distance(decode_image(source), expected) <= tolerance


def huge_png(side):
    data, header = saved(GREY), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    return data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((saved(picture(0, 300, 200), format)[:900], "cut short") for format in ("PNG", "JPEG", "WEBP", "TIFF")),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (huge_png(12000), "12000 x 12000 pixels; the limit"),
        (huge_png(90000), "the limit of 134,217,728"),
        (np.zeros((9, 9, 9)), "channels"),
        (np.full((9, 9), np.nan), "values must be"),
        (np.full((9, 9), -0.5), "values must be"),
        ({"a": 1}, "must be a path"),
    ],
    ids=lambda value: "",
)
def test_a_bad_picture_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        decode_image(source)


def tone(rate, seconds=2):
    return (0.4 * np.sin(np.arange(rate * seconds) * 2 * np.pi * 440 / rate)).astype(np.float32)


SOUND_FILES = [("wav", "pcm_s16le", 44100), ("wav", "pcm_s24le", 8000), ("flac", "flac", 48000)]
SOUND_FILES += [
    ("mp3", "libmp3lame", 44100),
    ("ogg", "libopus", 48000),
    ("mp4", "aac", 32000),
    ("webm", "libopus", 48000),
]


@pytest.mark.parametrize(("format", "codec", "rate"), SOUND_FILES)
def test_stereo_at_any_rate_is_its_mean_at_the_model_s(format, codec, rate):
    got = decode_audio(sound_file([tone(rate) * 1.5, tone(rate) * 0.5], rate, format, codec), RATE)
    assert abs(len(got) - 2 * RATE) < 600
    assert np.abs(got[2000:30000] - tone(RATE)[2000:30000]).max() < (0.001 if "pcm" in codec else 0.06)


@pytest.mark.parametrize(
    "source",
    [
        (tone(44100), 44100),
        {"array": np.stack([tone(8000)] * 2, 1), "sampling_rate": 8000, "path": "a.wav"},
        (tone(RATE) * 32768).astype(np.int16),
        torch.tensor(tone(RATE))[None],
        tone(RATE).tolist(),
    ],
    ids=lambda value: "",
)
def test_samples(source):
    assert np.abs(decode_audio(source, RATE)[200:31000] - tone(RATE)[200:31000]).max() < 0.001


@pytest.mark.parametrize(("format", "codec", "rate"), [each for each in SOUND_FILES if each[0] != "ogg"])
def test_a_cut_sound_is_refused(format, codec, rate):
    data = sound_file([np.tile(sound(0), 30)], rate, format, codec)
    with pytest.raises(InputError, match="cut short"):
        decode_audio(data[: len(data) // 2], RATE)


def test_other_bad_sounds(monkeypatch, tmp_path):
    (tmp_path / "other.wav").write_bytes(whole := sound_file([tone(RATE)], RATE, "wav", "pcm_s16le"))
    monkeypatch.chdir(tmp_path)
    for source, message in (
        (b"ffconcat version 1.0\nfile other.wav\n", "not an audio file"),
        (video_file([COLOUR], 1), "has no audio"),
        (np.zeros(0), "no samples"),
        (np.array([np.nan]), "finite"),
        (np.arange(9), "int64"),
        ((tone(RATE), 0), "sampling rate"),
    ):
        with pytest.raises(InputError, match=message):
            decode_audio(source, RATE)
    monkeypatch.setattr(containers, "MAX_SECONDS", 1)
    with pytest.raises(InputError, match="lasts 2 seconds; the limit is 1"):
        decode_audio(whole, RATE)


FRAMES = [picture(seed, 64, 48) for seed in range(30)]


@pytest.mark.parametrize(
    ("format", "codec"), [("mp4", "libx264"), ("webm", "libvpx-vp9"), ("matroska", "libx264"), ("avi", "mpeg4")]
)
def test_a_video_gives_the_chosen_frames_and_a_cut_one_is_refused(format, codec):
    video = Video(data := video_file(FRAMES, 10, format, codec))
    assert (video.count, video.fps, video.size) == (30, 10, (64, 48))
    for index, frame in zip([0, 7, 29, 29], video.frames([0, 7, 29, 29]), strict=True):
        assert np.argmin([distance(frame, each) for each in FRAMES]) == index
    with pytest.raises(InputError, match="cut short"):
        Video(data[: len(data) * 2 // 3])


def test_a_phone_s_video_is_upright():
    video = Video(video_file([each.rotate(90, expand=True) for each in FRAMES[:2]], 10, "mov", "png", rotation=-90))
    assert video.size == (64, 48) and distance(next(video.frames([1])), FRAMES[1]) == 0


def test_a_video_s_digest_has_its_frames_and_its_timing():
    given = FRAMES[:2], np.stack(FRAMES[:2]), FRAMES[1:3], {"video": FRAMES[:2], "fps": 3}
    digests = [Video(each).digest for each in given]
    assert digests[0] == digests[1] and len(set(digests)) == 3
    for source, message in ([], "0 frames"), ([COLOUR, FRAMES[0]], "one size"), ({"video": FRAMES, "fsp": 1}, "'fps'"):
        with pytest.raises(InputError, match=message):
            Video(source)


@pytest.fixture
def site():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            targets = {"/moved": "/a%20b", "/loop": "/loop", "/file": "file:///nothing"}
            self.send_response(302 if self.path in targets else 404 if self.path == "/gone" else 200)
            self.send_header("Location", targets.get(self.path, ""))
            if self.path != "/endless":
                self.send_header("Content-Length", {"/cut": 90, "/large": 10**10}.get(self.path, 5))
            self.end_headers()
            self.wfile.write(b"bytes" * (99 if self.path == "/endless" else 1))

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_every_kind_of_source(tmp_path, site):
    (path := tmp_path / "ü b.png").write_bytes(b"bytes")
    encoded = f"data:image/png;base64,{base64.b64encode(b'bytes').decode()}"
    for source in (path, str(path), path.as_uri(), bytearray(b"bytes"), encoded, f"{site}/a b", f"{site}/moved"):
        assert read_file(source, "image") == b"bytes"
    assert read_file(base64.b64encode(saved(COLOUR, "JPEG")).decode(), "image") == saved(COLOUR, "JPEG")


def test_bad_sources(tmp_path, site, monkeypatch):
    monkeypatch.setitem(sources.MAX_BYTES, "audio", 100)
    (tmp_path / "large").write_bytes(bytes(101))
    for source, message in (
        (tmp_path / "absent.wav", "No such file"),
        (b"", "empty"),
        ("data:audio/wav;base64,abcde", "base64"),
        *((each, "larger than the limit") for each in (tmp_path / "large", f"{site}/large", f"{site}/endless")),
        (f"{site}/gone", "404"),
        (f"{site}/cut", "85 bytes early"),
        (f"{site}/loop", "loop"),
        (f"{site}/file", "not allowed"),
    ):
        with pytest.raises(InputError, match=message):
            read_file(source, "audio")
    with pytest.raises(InputError, match="not a regular file"):
        read_file(tmp_path, "image")


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_frames_at_uneven_times_are_taken_by_time(format):
    """Two seconds at 30 a second, then one a second. A frame's brightness tells its time."""
    with av.open(data := io.BytesIO(), "w", format) as file:
        stream = file.add_stream("libx264", 30, width=32, height=32)
        for tick in (*range(60), *range(60, 601, 30)):
            frame = av.VideoFrame.from_image(Image.new("RGB", (32, 32), (tick // 3,) * 3))
            frame.pts, frame.time_base = tick, Fraction(1, 30)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    video, seconds = Video(data.getvalue()), [0, 1, 5, 12, 20]
    assert video.count / video.fps == pytest.approx(20, abs=0.1)
    frames = video.frames([round(second * video.fps) for second in seconds])
    assert [np.mean(each) / 10 for each in frames] == pytest.approx(seconds, abs=0.4)


def test_sound_files_with_harmless_faults_are_whole():
    mp3, wav = (sound_file([sound(0, 3)], RATE, *each) for each in (("mp3", "libmp3lame"), ("wav", "pcm_s16le")))
    miscounted = wav[:4] + struct.pack("<I", len(wav)) + wav[8:]
    lengths = [len(decode_audio(each, RATE)) / RATE for each in (mp3 + mp3, mp3 + bytes(2000), miscounted)]
    assert lengths == pytest.approx([6, 3, 3], abs=0.25)
    with pytest.raises(InputError, match="from -1 to 1"):
        decode_audio(sound(0) * 32768, RATE)


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(format, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = saved(COLOUR, format, exif=exif)
    assert distance(decode_image(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))) == 0


def test_odd_exif_and_odd_ranges_leave_a_picture_as_it_looks():
    overshot = np.asarray(GREY) / 255
    overshot[np.asarray(GREY) == 0] = -0.01
    white = GREY.point(lambda _: 255)
    for source, expected in (
        (saved(COLOUR, exif=b"Exif\0\0nonsense"), COLOUR),
        (GREY.convert("I"), GREY),
        (overshot, GREY),
        (np.asarray(white) / 254.9, white),
        ((np.asarray(GREY, int) * 257).astype(">u2"), GREY),
    ):
        assert distance(decode_image(source), expected) == 0


def test_a_video_parts_settings_reach_its_source_wherever_they_stand():
    parts = [{"type": "video_url", "video_url": {"url": "a", "fps": 1}}, {"type": "video", "fps": 3}]
    found = split_messages([{"role": "user", "content": parts}], {"video": ["b"]}, {}, True)[1]
    assert found == {"video": [{"video": "a", "fps": 1}, {"video": "b", "fps": 3}]}
