"""RAM that the GPU can reach, within a budget."""

import math
import mmap

import numpy as np
import psutil
import torch

from engine.errors import EngineError
from engine.kernels.gpu.driver import Driver
from engine.kernels.gpu.launch import Alias
from engine.kernels.gpu.memory import round_up

# Windows refuses near half of RAM, and one refusal can spoil later attempts.
_SAFE_SHARE = 0.4


def pinning_budget() -> int:
    """For all but the experts, whose share is in the plan."""
    return int(psutil.virtual_memory().total * _SAFE_SHARE)


class PinnedMemory:
    def __init__(self, driver: Driver, budget: int) -> None:
        self._driver = driver
        self._budget = budget
        self._regions: list[tuple[np.ndarray, int]] = []
        self.used = 0

    def pin(self, memory: np.ndarray, purpose: str) -> None:
        """`memory` starts on a page, and shares none with other pinned memory."""
        wanted = f"{math.ceil(memory.nbytes / 2**20)} MiB of RAM for {purpose}"
        if self.used + memory.nbytes > self._budget:
            raise EngineError(
                f"Pinning {wanted} would pass the limit of {self._budget >> 20} MiB. "
                "Lower --step-tokens, or run with --devices cpu."
            )
        if not self.try_pin(memory):
            raise EngineError(
                f"The GPU driver refused to pin {wanted}. "
                "Close other programs that use the GPU, or run with --devices cpu."
            )
        self.used += memory.nbytes

    def try_pin(self, memory: np.ndarray) -> bool:
        """Outside the budget: the plan has its own for experts."""
        address = self._driver.register(memory)
        if address is not None:
            self._regions.append((memory, address))
        return address is not None

    def zeros(self, shape: tuple[int, ...], dtype: str, purpose: str) -> np.ndarray:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        pages = round_up(max(size, 1), mmap.PAGESIZE)
        spare = np.zeros(pages + mmap.PAGESIZE, np.uint8)
        memory = spare[-spare.ctypes.data % mmap.PAGESIZE :][:pages]
        self.pin(memory, purpose)
        return memory[:size].view(dtype).reshape(shape)

    def alias(self, array: np.ndarray, dtype: torch.dtype) -> Alias:
        """On Windows this differs from the host's address, which no kernel may be given."""
        start = array.ctypes.data
        for memory, address in self._regions:
            offset = start - memory.ctypes.data
            if 0 <= offset <= memory.nbytes - array.nbytes and array.flags.c_contiguous:
                return Alias(address + offset, dtype)
        raise ValueError("the array is not a contiguous part of pinned memory")
