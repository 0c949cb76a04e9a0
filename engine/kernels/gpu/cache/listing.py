"""The host's instructions for a layer of a large step: where each expert lies, and when it runs."""

import numpy as np
import torch
import triton
import triton.language as tl

from engine.kernels.gpu.cache.fetching import copy_vectors
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import round_up
from engine.kernels.gpu.rows import copy

_KEEPERS = 16  # programs for each expert


@triton.jit(do_not_specialize=["wave", "vectors"])
def keep_kernel(
    table: tl.tensor, waves: tl.tensor, wave: tl.tensor, slots: tl.tensor, vectors: tl.tensor
) -> None:
    expert, program, programs = tl.program_id(1), tl.program_id(0), tl.num_programs(0)
    slot = tl.load(slots + expert)
    if (slot != 0) & (tl.load(waves + expert) == wave):
        copy_vectors(tl.load(table + expert), slot, 0, vectors, program, programs)


class Listing:
    """For each expert: its address, its wave or 0, and the slot in which it is to stay or 0."""

    def __init__(self, kit: Kit, experts: int) -> None:
        shape, self._experts = (3, round_up(experts, 2)), experts
        device, host = (
            kit.arena.allocate(shape, "int64"),
            kit.pinned.zeros(shape, "int64", "the expert cache"),
        )
        self.table, self.waves, self._slots = device
        self.host: tuple[np.ndarray, ...] = tuple(host[:, :experts])
        self.upload = copy(kit.pinned.alias(host, torch.int32), device, 2 * host.size)

    def keep(self, wave: int, slot_bytes: int) -> Launch:
        """Copy to their slots those of a wave's experts that have one."""
        arguments = self.table, self.waves, wave, self._slots, slot_bytes // 16
        return launch(keep_kernel, (_KEEPERS, self._experts), *arguments, warps=8)
