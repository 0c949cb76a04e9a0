"""The rows of `Batch.rotation`, worked out once for each position."""

from collections.abc import Sequence

import numpy as np

from engine.kernels.ops import PAGE_TOKENS, pages_for
from engine.layers.decoder import Rotary


class Rotations:
    def __init__(self, rotary: Rotary, positions: int) -> None:
        """It starts with that many positions, and grows."""
        self._rotary = rotary
        self._within_page = self._turns(np.arange(PAGE_TOKENS)) * rotary.magnitude
        self._rows = np.zeros((0, 2 * len(rotary.frequencies)), np.float32)
        self._known = 0
        self.between(0, positions)

    def between(self, start: int, stop: int) -> np.ndarray:
        if stop > self._known:
            self._extend(pages_for(stop) * PAGE_TOKENS)
        return self._rows[start:stop]

    def at(self, places: np.ndarray, axes: Sequence[int]) -> np.ndarray:
        """For positions [tokens, axes], of which each pair follows one."""
        table = self.between(0, int(places.max()) + 1)
        return np.take_along_axis(table, places[:, [*axes, *axes]], axis=0)

    def _extend(self, stop: int) -> None:
        known, pairs = self._known, len(self._rotary.frequencies)
        if stop > len(self._rows):
            earlier, self._rows = self._rows, np.empty((2 * stop, 2 * pairs), np.float32)
            self._rows[:known] = earlier[:known]
        # Adding angles by a complex product is far quicker than a sine and a cosine.
        pages = self._turns(np.arange(known, stop, PAGE_TOKENS))
        for start, page in zip(range(known, stop, PAGE_TOKENS), pages, strict=True):
            turns, rows = page * self._within_page, self._rows[start : start + PAGE_TOKENS]
            for table in self._rotary.tables:
                own = turns[:, table.start // 2 : table.stop // 2]
                middle = table.start + len(table) // 2
                rows[:, table.start : middle], rows[:, middle : table.stop] = own.real, own.imag
        self._known = stop

    def _turns(self, positions: np.ndarray) -> np.ndarray:
        turns: np.ndarray = np.exp(1j * np.multiply.outer(positions, self._rotary.frequencies))
        return turns
