"""What layers keep of sequences, and its way to and from RAM."""

from functools import cached_property

import numpy as np

from engine.kernels.ops import Buffer, Ops


class KeptRows:
    """Several layers' buffers, each with a row for every KV page, or for every slot of state."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._buffers: list[Buffer] = []

    def add(self, buffer: Buffer | None) -> None:
        if buffer is not None:
            self._buffers.append(buffer)

    @cached_property
    def staged(self) -> np.ndarray:
        """Room for one row of every layer, once all are loaded."""
        size = sum(each[:1].nbytes for each in self._buffers)
        return self._ops.host_array((size,), "uint8") if size else np.zeros(0, np.uint8)

    def copy(self, index: int, outward: bool) -> None:
        """From a row to `staged`, or the other way."""

        def copy() -> None:
            start = 0
            for buffer in self._buffers:
                row = buffer[index : index + 1]
                staged = self.staged[start : start + row.nbytes]
                if outward:
                    self._ops.download(row, staged)
                else:
                    self._ops.upload(staged, row)
                start += row.nbytes

        self._ops.run(copy)
