import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from engine.errors import EngineError
from engine.vision.pixels import FORMATS, open_image, read_pixels, token_grid
from tests.tiny_vision import picture, saved

BOUNDS = 8, 64, 4096
COLOURS = np.asarray(picture(16, 8))
GREYS = np.ascontiguousarray(COLOURS[..., 0])


def pixels_of(data):
    return read_pixels(open_image(data), *BOUNDS)


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP"])
def test_lossless_formats(format):
    assert (pixels_of(saved(Image.fromarray(COLOURS), format, lossless=True)) == COLOURS).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_upright(format):
    image, exif = Image.fromarray(COLOURS), Image.Exif()
    for orientation in range(1, 9):
        exif[ExifTags.Base.Orientation] = orientation
        data = saved(image, format, exif=exif)
        assert pixels_of(data).shape[0] == (8 if orientation < 5 else 16)
        assert (pixels_of(data) == np.asarray(ImageOps.exif_transpose(open_image(data)))).all()
    assert pixels_of(saved(image, format, exif=b"Exif\0\0damaged")).shape == COLOURS.shape


@pytest.mark.parametrize("values", [GREYS, GREYS.astype(np.uint16) * 257])
def test_greys_of_8_and_16_bits(values):
    assert (pixels_of(saved(Image.fromarray(values))) == GREYS[..., None]).all()


def test_what_is_transparent_lies_on_white():
    alpha = GREYS[::-1, :, None]
    wanted = 255 - (255 - COLOURS) * (alpha / 255)
    assert abs(pixels_of(saved(Image.fromarray(np.dstack((COLOURS, alpha))))) - wanted).max() < 1
    clear = Image.new("P", (8, 8))
    assert (pixels_of(saved(clear, "GIF", transparency=0)) == 255).all()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [8200, 10_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    data = saved(picture(8, 8))
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    data = data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    with pytest.raises(EngineError, match="more than 67,108,864 pixels"):
        token_grid(open_image(data).size, *BOUNDS)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from(FORMATS), st.integers(0, 500), st.integers(0, 255), st.booleans())
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_refused(format, place, byte, cut):
    data = bytearray(saved(Image.fromarray(COLOURS), format))
    place %= len(data)
    data[place : None if cut else place + 1] = [byte]
    try:
        token_grid(open_image(data).size, *BOUNDS)
        assert pixels_of(bytes(data)).shape[2] == 3
    except EngineError as error:
        assert str(error).startswith("The image")


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(40, 8000), st.integers(40, 8000), st.sampled_from([256, 4096]))
def test_sizes_are_those_of_transformers(width, height, tokens):
    module = pytest.importorskip("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    rows, columns = token_grid((width, height), 32, 1 << 16, tokens << 10)
    assert (32 * rows, 32 * columns) == module.smart_resize(height, width, 32, 65536, tokens << 10)
    assert np.prod(token_grid((width, height), 32, 1 << 16, 3 << 10)) <= 3
