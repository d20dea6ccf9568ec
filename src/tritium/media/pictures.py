"""A picture as a person sees it: upright, 8-bit RGB, and on white where it is transparent."""

import io
import warnings
from reprlib import repr as brief
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from tritium.errors import InputError

MAX_PIXELS = 1 << 27
# Pillow reads more, some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


def as_array(source: Any, what: str) -> np.ndarray:
    if hasattr(source, "detach"):
        source = (source.float() if source.is_floating_point() else source).detach().cpu()
    try:
        array = np.array(source)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise InputError(f"it must be a path, a URL, bytes or {what}, got {brief(source)}")
    return array


def check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(f"it has {width} x {height} pixels; the limit is 1 to {MAX_PIXELS:,}")


def decode_picture(source: Any) -> Image.Image:
    """From a file's bytes, a PIL image or an array. The result shares nothing with the source."""
    try:
        with warnings.catch_warnings(action="ignore"):
            if isinstance(source, bytes):
                Image.init()
                source = Image.open(io.BytesIO(source), formats=[name for name in _FORMATS if name in Image.OPEN])
            image = source if isinstance(source, Image.Image) else _from_array(source)
            check_pixels(*image.size)
            return _visible(ImageOps.exif_transpose(image))
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"it is cut short, or not a picture in one of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise InputError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the picture is cut short or damaged: {error}") from None


def _from_array(source: Any) -> Image.Image:
    array = as_array(source, "a PIL image or an array")
    if array.ndim == 3 and array.shape[2] > 4 >= array.shape[0]:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise InputError(f"an array must be [height, width] or have 1 to 4 channels, got shape {list(array.shape)}")
    array = array[..., 0] if array.shape[2:] == (1,) else array
    return Image.fromarray(_eight_bits(array, 65535 if array.dtype == np.uint16 else 255))


def _eight_bits(array: np.ndarray, white: int) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    white = 1 if array.dtype.kind in "bf" and array.max() <= 1 else white
    if not 0 <= array.min() <= array.max() <= white:
        raise InputError(f"its values must be from 0 to 1 or to {white}, got {array.min()} to {array.max()}")
    return (array * (255 / white)).round().astype(np.uint8)


def _visible(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        image = Image.fromarray(_eight_bits(np.asarray(image), 255 if image.mode == "F" else 65535))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
