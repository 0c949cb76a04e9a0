"""Slots in VRAM that belongs to others: KV pages that hold nothing yet, and the workspace."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch

from engine.kernels.gpu.cache.layer import CachedLayer

# Decoders read a few bytes past a matrix.
_OVERREAD = 256


class Loan:
    """Some arrays that their owner fills from the start, all to the same extent.

    `extent` counts units, of which each array has one a row.
    """

    def __init__(self, arrays: Sequence[torch.Tensor], layers: Sequence[CachedLayer]) -> None:
        # For each slot: the layer, the slot's memory, and the last extent that leaves it free.
        self._slots: list[tuple[CachedLayer, torch.Tensor]] = []
        limits = []
        needs = [
            (each.slots, number)
            for number, each in enumerate(layers)
            if each.slots < each.most_slots
        ]
        heapq.heapify(needs)
        # From the arrays' ends, so that all layers lose about equally as the extent grows.
        spaces = [
            (-1.0, index, array.nbytes // 256 * 256 - _OVERREAD)
            for index, array in enumerate(arrays)
        ]
        while needs and spaces:
            (_, index, end), layer = heapq.heappop(spaces), layers[needs[0][1]]
            array, start = arrays[index], end - layer.kind.layout.size
            if start < 0:
                continue
            self._slots.append((layer, array.view(-1).view(torch.uint8)[start:end]))
            limits.append(start // (array.nbytes // len(array)))
            heapq.heappush(spaces, (-start / array.nbytes, index, start))
            layer.slots += 1
            _, number = heapq.heappop(needs)
            if layer.slots < layer.most_slots:
                heapq.heappush(needs, (layer.slots, number))
        self._limits = np.array(limits, np.int64)
        self._lent = np.zeros(len(limits), bool)
        self.extent = -1

    def changes_at(self, extent: int) -> bool:
        if extent != self.extent and (self._lent == (self._limits >= extent)).all():
            self.extent = extent
        return extent != self.extent

    def move_to(self, extent: int) -> list[torch.Tensor]:
        """Edit the host's books, and return the memory that its owner gets back."""
        lent, taken_back = self._limits >= extent, []
        changed: dict[tuple[CachedLayer, bool], list[int]] = {}
        for index in np.flatnonzero(lent != self._lent).tolist():
            layer, memory = self._slots[index]
            changed.setdefault((layer, lent[index]), []).append(memory.data_ptr())
            if not lent[index]:
                taken_back.append(memory)
        for (layer, gains), addresses in changed.items():
            (layer.page.add_slots if gains else layer.page.remove_slots)(np.array(addresses))
        self._lent, self.extent = lent, extent
        return taken_back
