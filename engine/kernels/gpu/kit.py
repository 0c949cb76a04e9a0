"""What the parts of one GPU's back end share."""

from collections.abc import Sequence

import numpy as np
import torch

from engine.formats import Format
from engine.kernels.cpu import CpuOps
from engine.kernels.gpu.decoders import lookup_table, row_type
from engine.kernels.gpu.dense import Matrix
from engine.kernels.gpu.driver import Driver
from engine.kernels.gpu.memory import Arena, Workspace
from engine.kernels.gpu.pinned import PinnedMemory, pinning_budget
from engine.kernels.gpu.rounds import Spins
from engine.kernels.gpu.staging import PIECE_BYTES, StagingRing
from engine.kernels.gpu.stream import Stream
from engine.kernels.gpu.tiles import Tuning
from engine.weights import StoredTensor

# How much of a file is in RAM at a time on its way to VRAM, unless one tensor is larger.
_READ_BYTES = 256 << 20


class Kit:
    def __init__(
        self,
        driver: Driver,
        cpu: CpuOps,
        tuning: Tuning,
        step_tokens: int,
        reserve: int,
        transient: int,
    ) -> None:
        self.driver, self.cpu, self.tuning, self.step_tokens = driver, cpu, tuning, step_tokens
        self.stream = Stream(driver)
        self.pinned = PinnedMemory(driver, pinning_budget())
        self.arena = Arena(driver, reserve)
        self.ring = StagingRing(self.stream, self.pinned, cpu, PIECE_BYTES)
        self.workspace = Workspace(self.arena, step_tokens, transient)
        self.spins = Spins(self.arena, self.pinned)
        self._codebooks: dict[Format, torch.Tensor] = {}

    def matrix(self, stored: StoredTensor) -> Matrix:
        data = self.arena.allocate((stored.nbytes,), "uint8")
        self.load([(data.data_ptr(), stored)])
        outputs, inputs = stored.shape
        kind = row_type(stored.format, inputs)
        return Matrix(data, self.codebook(stored.format), kind, outputs, stored.lead)

    def load(self, parts: Sequence[tuple[int, StoredTensor]]) -> None:
        """Read each tensor to its address in VRAM."""
        count = max(1, _READ_BYTES // max((stored.nbytes for _, stored in parts), default=1))
        for first in range(0, len(parts), count):
            addresses, tensors = zip(*parts[first : first + count], strict=True)
            arrays = [np.empty(stored.nbytes, np.uint8) for stored in tensors]
            self.cpu.files.read(zip(tensors, arrays, strict=True))
            self._send(list(zip(addresses, arrays, strict=True)))

    def place(self, values: np.ndarray) -> torch.Tensor:
        out = self.arena.allocate(values.shape, values.dtype.name)
        self._send([(out.data_ptr(), values.reshape(-1).view(np.uint8))])
        return out

    def codebook(self, format: Format) -> torch.Tensor:
        if format not in self._codebooks:
            self._codebooks[format] = self.place(lookup_table(format))
        return self._codebooks[format]

    def _send(self, parts: Sequence[tuple[int, np.ndarray]]) -> None:
        # After the stream, which may still be zeroing new VRAM.
        self.driver.follow(self.ring.send(parts, self.driver.mark()))
