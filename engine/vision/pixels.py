"""From an image file's bytes to the pixels that a tower takes."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from engine.errors import EngineError

# Pillow knows many more, some of which it reads by running other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
MOST_PIXELS = 64 << 20
MOST_ASPECT = 200
_TURN = Image.Transpose
# What undoes each of EXIF's orientations.
_CORRECTIONS = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}
_TOO_LARGE = f"The image has more than {MOST_PIXELS:,} pixels, which is the limit. Scale it down."


def open_image(data: bytes) -> Image.Image:
    """Only the header is read."""
    with _explained():
        return Image.open(io.BytesIO(data), formats=FORMATS)


def token_grid(size: tuple[int, int], side: int, least: int, most: int) -> tuple[int, int]:
    """Rows and columns of `side` pixels, near the image's shape, of `least` to `most` pixels."""
    width, height = size
    if width * height > MOST_PIXELS:
        raise EngineError(_TOO_LARGE)
    if not 0 < max(size) <= MOST_ASPECT * min(size):
        raise EngineError(f"The image is over {MOST_ASPECT} times as long as it is wide. Crop it.")
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 < least:
        growth = math.sqrt(least / (height * width))
        rows, columns = (math.ceil(length * growth / side) for length in (height, width))
    if rows * columns * side**2 > most:
        shrinkage = math.sqrt(height * width / most)
        rows, columns = (max(1, int(length / shrinkage / side)) for length in (height, width))
    # A thin image keeps one token across, which must not take it past the limit.
    return min(rows, most // side**2), min(columns, most // side**2)


def read_pixels(image: Image.Image, side: int, least: int, most: int) -> np.ndarray:
    """Upright, on white, and scaled to its `token_grid`: uint8 [height, width, 3]."""
    with _explained():
        image = _opaque(_upright(image))
        rows, columns = token_grid(image.size, side, least, most)
        return np.asarray(image.resize((columns * side, rows * side), Image.Resampling.BICUBIC))


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's exif_transpose also writes the EXIF data anew, which fails on some cameras' tags."""
    image.load()
    correction = None
    with suppress(Exception):  # damaged EXIF data leaves the pixels usable
        correction = _CORRECTIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if correction is None else image.transpose(correction)


def _opaque(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # converting it would clip, and not scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    ground = Image.new("RGB", image.size, "white")
    ground.paste(image, mask=image)
    return ground


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise EngineError("The image is not a JPEG, PNG, WebP, GIF or BMP. Convert it.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise EngineError(_TOO_LARGE) from None
    except (EngineError, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise EngineError(f"The image is damaged ({str(error)[:100]}). Save it again.") from None
