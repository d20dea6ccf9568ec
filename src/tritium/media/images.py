"""Decodes an image to what a person sees: upright, 8-bit RGB, and on white where it is transparent."""

import io
import warnings
from reprlib import repr as brief
from typing import Any

import numpy as np
from einops import rearrange
from PIL import ExifTags, Image, UnidentifiedImageError

from tritium.errors import InputError

MAX_PIXELS = 1 << 27
# Pillow reads more formats, some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# Pillow stretches greys of 2 and 4 bits to 8 bits by these factors.
_GREY_STEPS: dict[Any, int] = {"L;2": 85, "L;4": 17}
# The transposition that makes an image upright, for each EXIF orientation.
_EXIF_TRANSPOSES: dict[Any, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode_image(source: Any) -> Image.Image:
    """Return the RGB image in a file's bytes, a PIL image or an array. It shares no memory with the source."""
    try:
        with warnings.catch_warnings(action="ignore"):
            image = _open(source)
            check_pixels(*image.size)
            image = _whiten_transparent_colour(image)
            return _to_rgb(_make_upright(image))
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"it is cut short, or not an image in one of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise InputError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the image is cut short or damaged: {error}") from None


def as_array(source: Any, expected: str) -> np.ndarray:
    """Return a copy of a tensor, an array or nested lists as an array. `expected` names those in an error."""
    if hasattr(source, "is_floating_point"):  # a tensor, whose dtype numpy may lack
        source = source.float() if source.is_floating_point() else source
        source = source.detach().cpu()
    try:
        array = np.array(source)
    except ValueError:  # ragged lists
        array = None
    if array is None or array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"it must be a path, a URL, bytes or {expected}, got {brief(source)}")
    return array


def check_pixels(width: int, height: int) -> None:
    """Refuse an image or a frame of this size if it is empty or too large."""
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"it has {width} x {height} pixels; the limit is 1 to {MAX_PIXELS:,}")


def _open(source: Any) -> Image.Image:
    """Return a PIL image of the source. A file's pixels are not read yet."""
    if isinstance(source, Image.Image):
        return source
    if not isinstance(source, bytes):
        return _from_array(source)
    Image.init()
    return Image.open(io.BytesIO(source), formats=[name for name in _FORMATS if name in Image.OPEN])


def _whiten_transparent_colour(image: Image.Image) -> Image.Image:
    """Paint a PNG's one transparent colour white where its samples do not have 8 bits, which Pillow gets wrong."""
    colour = image.info.get("transparency")
    if colour is None or image.mode not in ("L", "RGB", "I", "I;16", "I;16B"):
        return image
    tiles = getattr(image, "tile", None)
    raw_mode = tiles[0][3] if tiles and image.format == "PNG" else None  # it is known only until the image is loaded

    if image.mode.startswith("I"):
        is_transparent = np.asarray(image) == colour
    elif raw_mode in _GREY_STEPS:
        is_transparent = np.asarray(image) == colour * _GREY_STEPS[raw_mode]
    elif raw_mode == "RGB;16B":
        is_transparent = (_sixteen_bit_samples(image) == colour).all(-1)
    elif image.mode == "RGB" and max(colour) > 255:  # a caller has loaded it, and only the high bytes are left
        is_transparent = (np.asarray(image) == np.array(colour) >> 8).all(-1)
    else:
        return image

    pixels = np.array(image)
    pixels[is_transparent] = 65535 if image.mode.startswith("I") else 255
    whitened = Image.fromarray(pixels)
    whitened.info = {name: value for name, value in image.info.items() if name != "transparency"}
    return whitened


def _sixteen_bit_samples(png: Any) -> np.ndarray:
    """Return the samples [height, width, 3] of a 16-bit RGB PNG that is not loaded yet.

    Pillow keeps each sample's high byte. Decoding the file again as little-endian gives the low byte.
    """
    png.fp.seek(0)
    low_bytes: Any = Image.open(io.BytesIO(png.fp.read()), formats=["PNG"])
    (tile,) = low_bytes.tile
    is_named = hasattr(tile, "_replace")  # it is a plain tuple in older releases of Pillow
    low_bytes.tile = [tile._replace(args="RGB;16L") if is_named else (*tile[:3], "RGB;16L")]
    return np.asarray(png).astype(np.uint16) << 8 | np.asarray(low_bytes)


def _make_upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation. Pillow's `exif_transpose` also rewrites the EXIF, which fails on many cameras'."""
    image.load()
    try:
        transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # a viewer ignores EXIF that it cannot read
        transpose = None
    return image if transpose is None else image.transpose(transpose)


def _from_array(source: Any) -> Image.Image:
    """Return the image in an array [height, width], with up to 4 channels on a first or last axis."""
    array = as_array(source, "a PIL image or an array")
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2]:
        array = rearrange(array, "channels height width -> height width channels")
    num_channels = array.shape[2] if array.ndim == 3 else 1
    if array.ndim not in (2, 3) or num_channels > 4 or not array.size:
        raise InputError(f"an array must be [height, width] or have 1 to 4 channels, got shape {list(array.shape)}")
    if array.ndim == 3 and num_channels == 1:
        array = array[..., 0]
    is_uint16 = array.dtype.kind == "u" and array.dtype.itemsize == 2  # in either byte order
    return Image.fromarray(_to_eight_bits(array, white=65535 if is_uint16 else 255))


def _to_eight_bits(array: np.ndarray, white: int) -> np.ndarray:
    """Scale values from 0 to `white` to uint8. Floats and booleans that lie around 0 to 1 have 1 as white."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind in "bf" and array.min() > -0.5 and array.max() < 1.5:  # resizing overshoots
        array = array.clip(0, 1)
        white = 1
    if not 0 <= array.min() <= array.max() <= white:
        raise InputError(f"its values must be from 0 to 1 or to {white}, got {array.min()} to {array.max()}")
    return (array * (255 / white)).round().astype(np.uint8)


def _to_rgb(image: Image.Image) -> Image.Image:
    """Return an 8-bit RGB copy, on white where the image is transparent."""
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        array = np.asarray(image)
        has_sixteen_bits = image.mode.startswith("I;") or (image.mode == "I" and array.max() > 255)
        image = Image.fromarray(_to_eight_bits(array, white=65535 if has_sixteen_bits else 255))
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")
