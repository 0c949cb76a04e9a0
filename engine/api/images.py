"""The images of a chat: from parts of its messages to tokens of its prompt.

Each stands in its message's text as a mark that nobody can guess. So it passes through any
template, wherever that puts the text, and no text can pose as an image.
"""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from engine.errors import EngineError, RequestError
from engine.runtime.requests import PromptImage

if TYPE_CHECKING:
    from engine.api.sight import Sight, Source

MOST_IMAGES = 1024
# An agent cannot take a tool's result back, so a refusal would end its whole session.
LEFT_OUT = "[An image or file was left out here: this model cannot read it.]"


class _Found(NamedTuple):
    field: str
    source: "Source"
    tokens: int


class ChatImages:
    """Its methods are in the order of their use."""

    def __init__(self, sight: "Sight | None") -> None:
        self._sight = sight
        self._secret = secrets.token_hex(8)
        self._found: list[_Found] = []
        self._shown: list[_Found] = []  # in the prompt's order

    def mark(self, field: str, from_tool: bool, part: Mapping[str, Any]) -> str:
        if self._sight is None:
            if from_tool:
                return LEFT_OUT
            raise RequestError(
                field,
                "This model reads only text. Images need a Qwen3-VL or Qwen3.5, with its mmproj "
                "file if it is a GGUF, and without --vision False or --machines.",
            )
        if len(self._found) == MOST_IMAGES:
            raise RequestError(field, f"A chat may have {MOST_IMAGES:,} images. Leave some out.")
        with _blamed_on(field):
            self._found.append(_Found(field, *self._sight.measure(part)))
        return f"(image {self._secret} {len(self._found) - 1})"

    def spell(self, prompt: str) -> str:
        """With one token of padding for each image."""
        if not (self._sight and self._found):
            return prompt
        mark = re.compile(rf"\(image {self._secret} (\d+)\)")
        self._shown = [self._found[int(number)] for number in mark.findall(prompt)]
        if lost := {each.field for each in self._found} - {each.field for each in self._shown}:
            raise RequestError(
                min(lost), "The chat template leaves this image out. Put it in a user's message."
            )
        return mark.sub(self._sight.spelling, prompt)

    def expand(self, tokens: list[int]) -> list[int]:
        """With all of each image's tokens."""
        if not (self._sight and self._shown):
            return tokens
        pad, counts = self._sight.pad, (each.tokens for each in self._shown)
        if tokens.count(pad) != len(self._shown):
            raise RequestError("messages", "The chat template writes an image's tokens for none.")
        return [id for token in tokens for id in [token] * (next(counts) if token == pad else 1)]

    def place(self, prompt: Sequence[int]) -> tuple[PromptImage, ...]:
        """Decode them, now that the prompt is known to fit."""
        placed, stop = [], 0
        for each in self._shown:
            assert self._sight
            start = prompt.index(self._sight.pad, stop)
            with _blamed_on(each.field):
                placed.append(self._sight.decode(each.source, start))
            stop = start + each.tokens
        return tuple(placed)


@contextmanager
def _blamed_on(field: str) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise RequestError(field, str(error)) from None
