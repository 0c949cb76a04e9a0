"""The pairs that the CPU takes in a large step. Their rows cross in pinned RAM, by expert."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import triton
import triton.language as tl

from engine.kernels.gpu.cache.division import CpuCosts
from engine.kernels.gpu.cache.layer import CachedLayer
from engine.kernels.gpu.experts import Mixture, SlotLayout
from engine.kernels.gpu.grouped import RESULT_SCALE, Grouped, Groups, group_tile
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.operands import to_half
from engine.kernels.gpu.rows import row_warps
from engine.kernels.gpu.workspace import CPU_ROW_BYTES
from engine.kernels.ops import Routing

# The wave of the CPU's experts.
CPU_WAVE = tl.constexpr(-1)


@triton.jit
def _pair(groups: Groups, waves: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    _, pairs, _ = group_tile(groups, waves, CPU_WAVE, tl.program_id(0), LAYOUT.experts, 1)
    return tl.sum(pairs).to(tl.int64)


@triton.jit
def gather_kernel(
    groups: Groups, waves: tl.tensor, x: tl.tensor, rows: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    HIDDEN: tl.constexpr = LAYOUT.hidden
    token, column = (
        _pair(groups, waves, LAYOUT) // LAYOUT.top_k,
        tl.arange(0, triton.next_power_of_2(HIDDEN)),
    )
    row = tl.load(x + token * HIDDEN + column, column < HIDDEN).to(tl.float32)
    tl.store(rows + tl.program_id(0) * HIDDEN + column, row, column < HIDDEN)


@triton.jit
def scatter_kernel(
    groups: Groups,
    waves: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    results: tl.tensor,
    LAYOUT: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = LAYOUT.hidden
    pair, column = _pair(groups, waves, LAYOUT), tl.arange(0, triton.next_power_of_2(HIDDEN))
    row = tl.load(rows + tl.program_id(0) * HIDDEN + column, column < HIDDEN, volatile=True)
    row *= RESULT_SCALE * tl.load(weights + pair)
    tl.store(results + pair * HIDDEN + column, to_half(row), column < HIDDEN)


class CpuPairs:
    def __init__(self, kit: Kit, layout: SlotLayout) -> None:
        self._kit, self._layout = kit, layout
        self.capacity = min(kit.step_tokens * layout.top_k, CPU_ROW_BYTES // (8 * layout.hidden))
        shape = 2, self.capacity, layout.hidden
        self._inputs, self._outputs = kit.pinned.zeros(
            shape, "float32", "the CPU's share of a prompt"
        )
        self._aliases = [kit.pinned.alias(x, torch.float32) for x in (self._inputs, self._outputs)]
        self._ones = np.ones((self.capacity, 1), np.float32)
        # The calling thread has the link and the GPU to feed meanwhile.
        self._thread = ThreadPoolExecutor(1, "experts")

    def crossings(
        self, work: Mixture, grouped: Grouped, waves: torch.Tensor, rows: int
    ) -> tuple[Launch, Launch]:
        """What sends the rows to the CPU, and what takes its results."""
        layout, (inputs, outputs) = self._layout, self._aliases

        def crossing(kernel: object, *arguments: object) -> Launch:
            warps = row_warps(layout.hidden)
            return launch(
                kernel, (rows,), grouped.groups, waves, *arguments, LAYOUT=layout, warps=warps
            )

        return (
            crossing(gather_kernel, work.x.halves, inputs),
            crossing(scatter_kernel, outputs, work.routing.weights, grouped.results),
        )

    def start(
        self,
        layer: CachedLayer,
        experts: np.ndarray,
        counts: np.ndarray,
        gathered: Callable[[], bool],
        costs: CpuCosts,
    ) -> Callable[[], None]:
        """Return what waits for the results. Until then, the CPU's pool is taken."""
        cpu, chosen = self._kit.cpu, np.repeat(experts.astype(np.int32), counts[experts])[:, None]
        rows = len(chosen)
        inputs, outputs = self._inputs[:rows], self._outputs[:rows]

        def mix() -> None:
            cpu.clear(outputs)
            cpu.mix_experts(
                inputs, layer.store.bank, Routing(chosen, self._ones[:rows]), 1.0, outputs
            )

        program = cpu.record(mix)

        def run() -> None:
            started = time.perf_counter()
            program()
            costs.observe(len(experts), rows, time.perf_counter() - started)

        self._kit.stream.wait(gathered)
        return self._thread.submit(run).result
