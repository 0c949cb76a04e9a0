"""What goes round the ring: a row of integers that says what to do, then the data for it."""

from collections.abc import Sequence
from enum import IntEnum
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from engine.kernels.ops import pages_for
from engine.layers.base import LOOK_BACK
from engine.layers.decoder import Decoder
from engine.placement.plan import Plan
from engine.runtime.step import Span, StateSlots

_NUMBER = np.dtype("<i4")
_HEADER, _SPAN_HEADER = 4, 6


class Kind(IntEnum):
    READY = 0  # once loaded, each follower adds its sizes and its fingerprint
    STEP = 1  # the data are hidden states, from the first follower on
    READ_PAGE = 2  # each follower adds its part of the page
    WRITE_PAGE = 3  # each takes its part from the front
    READ_STATE = 4  # the same for a slot of recurrent state
    WRITE_STATE = 5


class Order(NamedTuple):
    kind: Kind
    kv_extent: int = 0
    page: int = 0  # or slot
    spans: Sequence[Span] = ()

    def encode(self) -> np.ndarray:
        numbers = [0, self.kind, self.kv_extent, self.page]
        for span in self.spans:
            lists = span.tokens, span.pages, span.slots or (), span.before
            numbers += (span.start, span.outputs, *map(len, lists), *chain(*lists))
        numbers[0] = len(numbers)
        return np.array(numbers, _NUMBER)

    @staticmethod
    def decode(message: np.ndarray) -> tuple["Order", np.ndarray]:
        """The order, and the bytes after it."""
        end = _NUMBER.itemsize * int(message[: _NUMBER.itemsize].view(_NUMBER)[0])
        numbers = iter(message[:end].view(_NUMBER).tolist())
        _, kind, kv_extent, page = islice(numbers, _HEADER)
        spans = []
        for start in numbers:
            outputs, *lengths = islice(numbers, _SPAN_HEADER - 1)
            tokens, pages, slots, before = (list(islice(numbers, length)) for length in lengths)
            passed = StateSlots(*slots) if slots else None
            spans.append(Span(tokens, start, pages, outputs, passed, before=before))
        return Order(Kind(kind), kv_extent, page, spans), message[end:]


def one_token_bytes(decoder: Decoder, plan: Plan) -> int:
    """The largest message for a step of one token."""
    numbers = _HEADER + _SPAN_HEADER + 1 + pages_for(plan.context) + len(StateSlots._fields)
    return _NUMBER.itemsize * (numbers + LOOK_BACK) + 4 * decoder.residual_size
