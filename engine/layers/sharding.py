"""How tensor parallelism cuts a layer."""

import math
from dataclasses import dataclass

from engine.weights import StoredTensor


@dataclass(frozen=True)
class Share:
    """A rank's part of every layer, in proportion to its weight among all ranks' weights."""

    weights: tuple[float, ...]
    rank: int

    def cut(self, size: int, unit: int = 1) -> range:
        """This rank's part of `size` things, which may be empty. Cuts are multiples of `unit`."""
        units = -(-size // unit)

        def edge(rank: int) -> int:
            before = sum(self.weights[:rank]) / sum(self.weights)
            return min(size, unit * math.floor(units * before + 0.5))

        return range(edge(self.rank), edge(self.rank + 1))

    def covers(self, point: float) -> bool:
        """Of a point from 0 up to 1. It is true on exactly one rank."""
        return int(point * 1024) in self.cut(1024)


WHOLE = Share((1.0,), 0)
NOTHING = Share((1.0, 0.0), 1)


def input_unit(matrix: StoredTensor) -> int:
    """Where a matrix's inputs can be cut: between blocks, and between groups of activations."""
    return math.lcm(32, matrix.format.block_weights)
