"""The VRAM through which a large step's missing experts pass, a wave at a time."""

import time
from collections import deque
from dataclasses import dataclass

import numpy as np

from engine.kernels.gpu.cache.division import CpuCosts
from engine.kernels.gpu.cache.layer import CachedLayer
from engine.kernels.gpu.driver import Driver, Mark
from engine.kernels.gpu.workspace import RING_WAVES


@dataclass
class Wave:
    layer: CachedLayer
    experts: np.ndarray  # all pinned, or none
    addresses: np.ndarray
    staged: bool
    costs: CpuCosts
    arrived: Mark | None = None  # once its copies are queued


class Ring:
    """Waves are copied in the order in which they were added, as soon as there is room for them."""

    def __init__(self, driver: Driver, address: int, size: int) -> None:
        self._driver, self._address = driver, address
        self._room = size // RING_WAVES // 256 * 256
        self._added = 0
        self.waves: deque[Wave] = deque()
        # For each free place, the next first: when the GPU is done with it.
        self._free: deque[Mark] = deque([driver.mark()] * RING_WAVES)

    def add(self, layer: CachedLayer, experts: np.ndarray, costs: CpuCosts, staged: bool) -> None:
        size = layer.kind.layout.size
        for first in range(0, len(experts), self._room // size):
            chosen = np.sort(experts[first : first + self._room // size])
            start = self._address + self._added % RING_WAVES * self._room
            addresses = start + size * np.arange(len(chosen))
            self.waves.append(Wave(layer, chosen, addresses, staged, costs))
            self._added += 1

    def drop_unsent(self) -> None:
        while self.waves and not self.waves[-1].arrived:
            self.waves.pop()
            self._added -= 1

    def send_one(self, may_stage: bool) -> bool:
        """Whether it could queue the next wave's copies."""
        wave = next((wave for wave in self.waves if not wave.arrived), None)
        if wave is None or not self._free or (wave.staged and not may_stage):
            return False
        started = time.perf_counter()
        wave.arrived = wave.layer.store.send(wave.experts, wave.addresses, self._free.popleft())
        if wave.staged:
            wave.costs.observe_staging(len(wave.experts), time.perf_counter() - started)
        return True

    def send_all(self, may_stage: bool) -> None:
        while self.send_one(may_stage):
            pass

    @property
    def has_unstaged(self) -> bool:
        """Whether some wave still needs the CPU's pool."""
        return any(wave.staged and not wave.arrived for wave in self.waves)

    def release_first(self) -> None:
        """The stream has all the work that reads the first wave."""
        self.waves.popleft()
        self._free.append(self._driver.mark())

    def experts_under_way(self) -> int:
        return sum(len(wave.experts) for wave in self.waves if wave.arrived and not wave.arrived())
