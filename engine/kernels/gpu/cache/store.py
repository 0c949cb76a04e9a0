"""A layer's experts in RAM: pinned copies laid out as slots, and the others, mapped or paged."""

import mmap
from dataclasses import replace

import numpy as np
import torch

from engine.kernels.gpu.cache.ledger import Page
from engine.kernels.gpu.driver import Mark
from engine.kernels.gpu.experts import SlotLayout
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Alias
from engine.kernels.gpu.memory import round_up
from engine.kernels.gpu.staging import joined
from engine.kernels.ops import ExpertShare, ExpertWeights, Gating
from engine.native import native
from engine.weights import StoredTensor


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
        self._arrays = [array for _, array in copies] + cpu.expert_bytes(others)
        matrices = (
            [cpu.matrix_from(array, each[0].format, each[0].shape) for array in self._arrays[i::3]]
            for i, each in enumerate(projections)
        )
        self.bank = cpu.bank_from(weights, list(share.on_host), *matrices)
        if cpu.pager:
            cpu.pager.add_layer(self.bank, weights, layout.top_k, share.on_host, len(self._to_pin))
        self.paged = cpu.paged(self.bank)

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

    def add_router(self, stored: StoredTensor, gating: Gating, bias: torch.Tensor | None) -> None:
        """The pager runs a copy of it early, on the CPU."""
        if self.paged:
            self._kit.stream.drain()
            ranks, logits = (
                each if each is None else each.cpu().numpy() for each in (gating.bias, bias)
            )
            self._kit.cpu.router(stored, replace(gating, bias=ranks), self.bank, logits)

    def rate(self, page: Page) -> None:
        """Tell the pager what the books know, and that it need not keep what is in VRAM."""
        if self.paged:
            self.paged.pages.set_worth(np.where(page.whole, np.float32(-1), page.values))

    def send(self, experts: np.ndarray, addresses: np.ndarray, after: Mark | None) -> Mark:
        """Copy experts to these slots, beside the stream. Unpinned ones take the CPU's pool."""
        layout, base = self._layout, self._memory.ctypes.data
        direct: list[tuple[int, int, int]] = []
        staged: list[tuple[int, np.ndarray]] = []
        paged: dict[int, int] = {}
        for expert, address in zip(experts.tolist(), addresses.tolist(), strict=True):
            place = expert - self._first
            if place < len(self.pinned):
                direct.append((address, base + place * layout.size, layout.size))
            elif self.paged and place >= len(self._to_pin):
                paged[expert] = address
            else:
                staged += self._parts(address, self._arrays[3 * place : 3 * place + 3])
        if direct or not (staged or paged):
            sent = self._kit.driver.fetch(joined(direct), after)
        if staged:
            sent = self._kit.ring.send(staged, after)
        for arrived in self.paged.arrivals(paged) if self.paged else ():
            parts = (part for each in arrived for part in self._parts(paged[each], arrived[each]))
            sent = self._kit.ring.send(parts, after)
        return sent

    def _parts(self, address: int, matrices: list[np.ndarray]) -> list[tuple[int, np.ndarray]]:
        return list(zip((address + at for at in self._layout.offsets), matrices, strict=True))
