"""A layer's experts in RAM: pinned copies in the layout of a slot, and the file for the others."""

import mmap

import numpy as np
import torch

from engine.kernels.gpu.driver import Mark
from engine.kernels.gpu.experts import SlotLayout
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Alias
from engine.kernels.gpu.memory import round_up
from engine.kernels.gpu.staging import joined
from engine.kernels.ops import ExpertShare, ExpertWeights
from engine.native import native


class Store:
    def __init__(
        self, kit: Kit, weights: ExpertWeights, layout: SlotLayout, share: ExpertShare
    ) -> None:
        self._kit, self._layout, self._first = kit, layout, share.on_host.start
        self._to_pin = share.on_host[: share.pinned]
        self.pinned = range(0)
        self.alias: Alias | None = None
        cpu, projections = kit.cpu, (weights.gate, weights.up, weights.down)
        size = round_up(len(self._to_pin) * layout.size, mmap.PAGESIZE)
        self._memory = native.allocate(size, cpu.large_pages)
        copies = [
            (projection[expert], self._memory[place * layout.size + at :][: projection[0].nbytes])
            for place, expert in enumerate(self._to_pin)
            for at, projection in zip(layout.offsets, projections, strict=True)
        ]
        cpu.place([array for _, array in copies])
        cpu.files.read(copies)
        others = [each[expert] for expert in share.on_host[share.pinned :] for each in projections]
        # Three for each expert.
        self._arrays = [array for _, array in copies] + cpu.weight_bytes(others)
        matrices = (
            [cpu.matrix_from(array, each[0].format, each[0].shape) for array in self._arrays[i::3]]
            for i, each in enumerate(projections)
        )
        self.bank = cpu.bank_from(weights, list(share.on_host), *matrices)

    @property
    def all_pinned(self) -> bool:
        return 3 * len(self.pinned) == len(self._arrays)

    def pin(self) -> None:
        """If the system refuses, the copies are used as the other experts are."""
        if self._to_pin and self._kit.pinned.try_pin(self._memory):
            self.pinned, self.alias = (
                self._to_pin,
                self._kit.pinned.alias(self._memory, torch.uint8),
            )

    def send(self, experts: np.ndarray, addresses: np.ndarray, after: Mark | None) -> Mark:
        """Copy experts to these slots, beside the stream. Unpinned ones take the CPU's pool."""
        layout, base = self._layout, self._memory.ctypes.data
        direct: list[tuple[int, int, int]] = []
        staged: list[tuple[int, np.ndarray]] = []
        for place, address in zip(
            (experts - self._first).tolist(), addresses.tolist(), strict=True
        ):
            if place < len(self.pinned):
                direct.append((address, base + place * layout.size, layout.size))
            else:
                arrays = self._arrays[3 * place : 3 * place + 3]
                staged += zip((address + at for at in layout.offsets), arrays, strict=True)
        if direct or not staged:
            sent = self._kit.driver.fetch(joined(direct), after)
        return self._kit.ring.send(staged, after) if staged else sent
