"""A PNG's transparent colour is white at every bit depth, and no other colour is."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tritium.media.images import decode_image

GREY, RGB, GREY_ALPHA, RGBA = 0, 2, 4, 6  # PNG's colour types
WHITE = [255, 255, 255]


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(depth, colour_type, pixels, transparent=None):
    """Return a PNG of one row. Pillow cannot write most of these depths."""
    bits = "".join(f"{sample:0{depth}b}" for pixel in pixels for sample in pixel)
    row = bytes(int(bits[i : i + 8].ljust(8, "0"), 2) for i in range(0, len(bits), 8))
    chunks = [chunk(b"IHDR", struct.pack(">IIBBBBB", len(pixels), 1, depth, colour_type, 0, 0, 0))]
    if transparent:
        chunks.append(chunk(b"tRNS", struct.pack(f">{len(transparent)}H", *transparent)))
    chunks += [chunk(b"IDAT", zlib.compress(b"\0" + row)), chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize(
    ("depth", "colour_type", "clear", "opaque", "seen"),
    [
        (16, GREY, [0x2020], [0x2021], [32, 32, 32]),
        (16, RGB, [0x1010, 0x2020, 0x3030], [0x1010, 0x2020, 0x3031], [16, 32, 48]),
        (16, RGB, [1, 2, 3], [0x0101, 0x0202, 0x0303], [1, 2, 3]),
        (8, RGB, [1, 2, 3], [1, 2, 4], [1, 2, 4]),
        (4, GREY, [3], [4], [68, 68, 68]),
        (2, GREY, [1], [2], [170, 170, 170]),
    ],
)
def test_only_the_transparent_colour_becomes_white(depth, colour_type, clear, opaque, seen):
    data = png(depth, colour_type, [clear, opaque], clear)
    for source in data, Image.open(io.BytesIO(data)):
        assert np.asarray(decode_image(source)).tolist() == [[WHITE, seen]]


@pytest.mark.parametrize(("colour_type", "colour"), [(GREY_ALPHA, [0x2020]), (RGBA, [0x2020] * 3)])
def test_a_16_bit_alpha_channel_applies(colour_type, colour):
    data = png(16, colour_type, [[*colour, 0], [*colour, 0xFFFF]])
    assert np.asarray(decode_image(data)).tolist() == [[WHITE, [32, 32, 32]]]
