"""Rows that layers have the host look up before each step, by the ids of its tokens."""

from collections.abc import Callable, Sequence

import numpy as np

from engine.kernels.ops import Buffer, Ops
from engine.layers.base import Lookup
from engine.runtime.step import Span


class Lookups:
    def __init__(self, ops: Ops, step_tokens: int) -> None:
        self._ops, self._step_tokens = ops, step_tokens
        self._staged: list[tuple[Lookup, np.ndarray]] = []
        self._length = 0  # the longest of theirs
        self._recent = np.zeros((0, 0), np.int64)

    def add(self, lookup: Lookup) -> Callable[[int], Buffer]:
        """Return the op that brings the rows for a step of so many tokens."""
        ops, self._length = self._ops, max(self._length, lookup.length)
        staged = ops.host_array((self._step_tokens, lookup.width), lookup.dtype)
        self._staged.append((lookup, staged))

        def fetch(tokens: int) -> Buffer:
            rows = ops.buffer(lookup.name, tokens, lookup.width, lookup.dtype)
            ops.upload(staged[:tokens], rows)
            return rows

        return fetch

    def describe(self, spans: Sequence[Span]) -> None:
        if self._staged:
            self._fill(np.vstack([self._recent_of(span) for span in spans]))

    def advance(self, tokens: np.ndarray) -> None:
        """After a step with one token of each sequence, for the step on these next ones."""
        if self._staged:
            self._fill(np.hstack([tokens[:, None], self._recent[:, :-1]], dtype=np.int64))

    def _recent_of(self, span: Span) -> np.ndarray:
        earlier = self._length - 1
        if len(span.before) < min(span.start, earlier):
            raise ValueError("a span that goes on needs the tokens before it")
        ids = np.array([*[-1] * earlier, *span.before, *span.tokens], np.int64)
        own = np.arange(len(ids) - len(span.tokens), len(ids))
        recent: np.ndarray = ids[own[:, None] - np.arange(self._length)]
        return recent

    def _fill(self, recent: np.ndarray) -> None:
        self._recent = recent
        for lookup, staged in self._staged:
            lookup.fill(recent[:, : lookup.length], staged[: len(recent)])
