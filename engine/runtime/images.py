"""Where images lie in a sequence, and what that does to its positions and its cache keys.

An image's tokens form a grid. All have its first position as their time, and count their row and
column from there. Text goes on after the longer side, so its positions fall behind its indices.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from engine.runtime.requests import PromptImage


class Grid(NamedTuple):
    start: int  # the index of its first token
    rows: int
    columns: int
    position: int

    @property
    def stop(self) -> int:
        return self.start + self.rows * self.columns

    @property
    def lag(self) -> int:
        """How far the positions of the text after it are behind."""
        return self.stop - self.position - max(self.rows, self.columns)

    def overlap(self, start: int, stop: int) -> tuple[slice, slice]:
        """Where it meets those indices: counted from `start`, and from its own first token."""
        first, last = max(start, self.start), min(stop, self.stop)
        return slice(first - start, last - start), slice(first - self.start, last - self.start)


class ImageLayout:
    def __init__(self, images: Sequence[PromptImage]) -> None:
        self._images = images
        self._grids: list[Grid] = []
        for image in images:
            position = image.start - self.lag_at(image.start)
            self._grids.append(Grid(image.start, image.rows, image.columns, position))

    def lag_at(self, index: int) -> int:
        """From the images that end before it."""
        passed = self._passed(index)
        return self._grids[passed - 1].lag if passed else 0

    def within(self, start: int, stop: int) -> list[tuple[Grid, PromptImage]]:
        met = range(self._passed(start), bisect_left(self._grids, stop, key=attrgetter("start")))
        return [(self._grids[number], self._images[number]) for number in met]

    def keyed(self, prompt: Sequence[int]) -> list[int]:
        """With negative numbers from each image's digest as its tokens, for the prefix cache."""
        tokens = list(prompt)
        for grid, image in zip(self._grids, self._images, strict=True):
            words = hashlib.shake_256(image.digest).digest(4 * (grid.stop - grid.start))
            tokens[grid.start : grid.stop] = (np.frombuffer(words, "<i4") | -(1 << 31)).tolist()
        return tokens

    def _passed(self, index: int) -> int:
        return bisect_right(self._grids, index, key=attrgetter("stop"))


def positions(start: int, stop: int, lag: int, grids: Sequence[Grid]) -> np.ndarray:
    """[tokens, 3]: time, row and column. `lag` holds until the first of the grids."""
    places = np.repeat(np.arange(start - lag, stop - lag)[:, None], 3, axis=1)
    for grid in grids:
        here, own = grid.overlap(start, stop)
        rows, columns = np.divmod(np.arange(own.start, own.stop), grid.columns)
        places[here] = grid.position + np.stack((0 * rows, rows, columns), axis=1)
        places[here.stop :] = np.arange(start + here.stop, stop)[:, None] - grid.lag
    return places
