"""The features of a step's image tokens, on their way into the hidden state."""

from collections.abc import Iterator, Sequence

import numpy as np

from engine.kernels.ops import Batch, Buffer, Ops, Routing
from engine.layers.base import Apply
from engine.runtime.step import Span


def image_rows(spans: Sequence[Span], rows: Sequence[range]) -> list[slice]:
    """Of the step, for each image in it."""
    found = []
    for span, own in zip(spans, rows, strict=True):
        for grid in span.grids:
            here, _ = grid.overlap(span.start, span.start + len(own))
            found.append(slice(own.start + here.start, own.start + here.stop))
    return found


def image_features(spans: Sequence[Span]) -> Iterator[np.ndarray]:
    """For each of `image_rows`: [levels, rows, hidden]."""
    for span in spans:
        for grid, features in zip(span.grids, span.features, strict=True):
            yield features[:, grid.overlap(span.start, span.start + len(span.tokens))[1]]


class DeepFeatures:
    """The levels that a rank adds after its first blocks."""

    def __init__(self, step_tokens: int, hidden: int) -> None:
        self._shape = step_tokens, hidden
        self._levels: dict[int, np.ndarray] = {}
        self.rows: Sequence[slice] = ()  # of the step that is about to run

    def after(self, layer: Apply, ops: Ops, level: int) -> Apply:
        """The layer, followed by a level's addition. Ranks sum their states only after that."""
        features = self._levels[level] = ops.host_array(self._shape, "float32")

        def apply(hidden: Buffer, batch: Batch) -> Routing | None:
            routing = layer(hidden, batch)
            for rows in self.rows:
                ops.add_rows(features[rows], hidden[rows])
            return routing

        return apply

    def fill(self, rows: slice, features: np.ndarray) -> None:
        """`features` begins with level 1."""
        for level, staged in self._levels.items():
            staged[rows] = features[level - 1]
