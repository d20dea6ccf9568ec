"""A picture as a person sees it: upright, 8-bit RGB, and on white where it is transparent."""

import io
import warnings
from reprlib import repr as brief
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tritium.errors import InputError

MAX_PIXELS = 1 << 27
# Pillow reads more, some of them by running other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TURNS: dict[Any, str] = {
    2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE",
    6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90",
}  # fmt: skip


def as_array(source: Any, what: str) -> np.ndarray:
    if hasattr(source, "is_floating_point"):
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
            return _visible(_upright(image))
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"it is cut short, or not a picture in one of {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise InputError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the picture is cut short or damaged: {error}") from None


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the EXIF anew, which fails on many cameras' odd fields."""
    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation))
    except Exception:  # a viewer ignores EXIF that it cannot read
        turn = None
    return image if turn is None else image.transpose(Image.Transpose[turn])


def _from_array(source: Any) -> Image.Image:
    array = as_array(source, "a PIL image or an array")
    if array.ndim == 3 and array.shape[2] > 4 >= array.shape[0]:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.shape[2:] > (4,) or not array.size:
        raise InputError(f"an array must be [height, width] or have 1 to 4 channels, got shape {list(array.shape)}")
    array = array[..., 0] if array.shape[2:] == (1,) else array
    return Image.fromarray(_eight_bits(array, 65535 if array.dtype.str[1:] == "u2" else 255))


def _eight_bits(array: np.ndarray, white: int) -> np.ndarray:
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind in "bf" and array.min() > -0.5 and array.max() < 1.5:  # resizing overshoots
        array, white = array.clip(0, 1), 1
    if not 0 <= array.min() <= array.max() <= white:
        raise InputError(f"its values must be from 0 to 1 or to {white}, got {array.min()} to {array.max()}")
    return (array * (255 / white)).round().astype(np.uint8)


def _visible(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white
        array = np.asarray(image)
        is_deep = image.mode.startswith("I;") or (image.mode == "I" and array.max() > 255)
        image = Image.fromarray(_eight_bits(array, 65535 if is_deep else 255))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
