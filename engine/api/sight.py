"""How a model takes an image: as a number of tokens, and as pixels."""

import base64
import hashlib
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from PIL import Image

from engine.checkpoint.files import read_bytes
from engine.errors import EngineError
from engine.layers.vision import Vision
from engine.runtime.requests import PromptImage
from engine.text.tokenizer import Tokenizer
from engine.vision.pixels import open_image, read_pixels, token_grid
from engine.vision.recent import RecentArrays

Source: TypeAlias = bytes | Image.Image
# Every turn of a chat brings its earlier images again.
_KEPT_PIXEL_BYTES = 256 << 20
_SPELLINGS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"


class Sight:
    """No image may fill more than half of the context."""

    spelling = "".join(_SPELLINGS)

    def __init__(self, vision: Vision, tokenizer: Tokenizer, context: int) -> None:
        ids = {text: id for id, text in tokenizer.added_tokens.items()}
        if absent := [text for text in _SPELLINGS if text not in ids]:
            raise EngineError(
                f"The tokenizer lacks {absent[0]}, so images cannot be read. Use the model's own "
                "tokenizer, or pass --vision False."
            )
        self.pad = ids[_SPELLINGS[1]]
        self._side = side = vision.token_side
        most = min(vision.most_pixels, max(1, context // 2) * side**2)
        self._bounds = side, min(vision.least_pixels, most), most
        self._recent = RecentArrays(_KEPT_PIXEL_BYTES)

    def measure(self, part: Mapping[str, Any]) -> tuple[Source, int]:
        """The image in a message's part, and its tokens. Only its header is decoded."""
        source = _source_in(part)
        image = open_image(source) if isinstance(source, bytes) else source
        rows, columns = token_grid(image.size, *self._bounds)
        return source, rows * columns

    def decode(self, source: Source, start: int) -> PromptImage:
        if isinstance(source, bytes):
            read = partial(read_pixels, open_image(source), *self._bounds)
            pixels = self._recent.get(hashlib.sha256(source).digest(), read)
        else:
            pixels = read_pixels(source, *self._bounds)
        rows, columns = (length // self._side for length in pixels.shape[:2])
        digest = hashlib.sha256(f"{rows} {columns} ".encode())
        digest.update(pixels.data)
        return PromptImage(start, rows, columns, digest.digest(), pixels)


def _source_in(part: Mapping[str, Any]) -> Source:
    source = part[part["type"]]
    source = source.get("url") if isinstance(source, Mapping) else source
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, os.PathLike):
        return read_bytes(Path(source))
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    # Text may come from anyone, so it never names a file.
    if not (isinstance(source, str) and source[:5].lower() == "data:"):
        raise EngineError(
            "An image must be a data: URL, a file's bytes, a pathlib.Path or a Pillow image."
        )
    try:
        # Clients break lines, and leave out the padding.
        return base64.b64decode(source.partition(",")[2] + "==")
    except ValueError:
        raise EngineError("The image is not valid base64. Encode it again.") from None
