"""What goes round the ring: a row of integers that says what to do, then the data for it."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

import numpy as np

from engine.kernels.ops import PAGE_TOKENS
from engine.layers.decoder import Decoder
from engine.placement.plan import Plan
from engine.runtime.step import Span

_NUMBER = np.dtype("<i4")
_HEADER, _SPAN_HEADER = 4, 4


class Kind(IntEnum):
    READY = 0  # once loaded, each follower adds its page's size and its fingerprint
    STEP = 1  # the data are hidden states, from the first follower on
    READ_PAGE = 2  # each follower adds its part of the page
    WRITE_PAGE = 3  # each takes its part from the front


class Order(NamedTuple):
    kind: Kind
    kv_extent: int = 0
    page: int = 0
    spans: Sequence[Span] = ()

    def encode(self) -> np.ndarray:
        numbers = [0, self.kind, self.kv_extent, self.page]
        for span in self.spans:
            numbers += len(span.tokens), span.start, len(span.pages), span.outputs
            numbers += (*span.tokens, *span.pages)
        numbers[0] = len(numbers)
        return np.array(numbers, _NUMBER)

    @staticmethod
    def decode(message: np.ndarray) -> tuple["Order", np.ndarray]:
        """The order, and the bytes after it."""
        end = _NUMBER.itemsize * int(message[: _NUMBER.itemsize].view(_NUMBER)[0])
        numbers = iter(message[:end].view(_NUMBER).tolist())
        _, kind, kv_extent, page = islice(numbers, _HEADER)
        spans = []
        for count in numbers:
            start, pages, outputs = islice(numbers, _SPAN_HEADER - 1)
            tokens = list(islice(numbers, count))
            spans.append(Span(tokens, start, list(islice(numbers, pages)), outputs))
        return Order(Kind(kind), kv_extent, page, spans), message[end:]


def one_token_bytes(decoder: Decoder, plan: Plan) -> int:
    """The largest message for a step of one token."""
    numbers = _HEADER + _SPAN_HEADER + 1 + plan.context // PAGE_TOKENS + 1
    return _NUMBER.itemsize * numbers + 4 * decoder.hidden_size
