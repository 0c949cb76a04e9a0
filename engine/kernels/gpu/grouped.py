"""Experts in large steps: pairs are sorted by expert, and each expert's go through GEMMs.

Experts may run in several waves. Each has its number in `waves`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.dense import row_addresses
from engine.kernels.gpu.experts import (
    ExpertType,
    Mixture,
    add_sums,
    finish_down,
    gated_rows,
    inner_operand,
)
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand, to_half
from engine.kernels.gpu.products import product
from engine.kernels.gpu.tiles import Tuning, ceil_div
from engine.kernels.ops import ExpertVectors

_SCANNED_PAIRS = tl.constexpr(4096)
_COMBINED_COLUMNS = tl.constexpr(1024)
# Results wait as float16, times their routing weight and this: some experts' reach 100,000.
RESULT_SCALE = tl.constexpr(1 / 16)


class Groups(NamedTuple):
    """The pairs, sorted by expert."""

    pairs: Any
    starts: Any
    counts: Any


@triton.jit(do_not_specialize=["pairs"])
def group_kernel(
    routed: tl.tensor,
    groups: Groups,
    recency: tl.tensor,
    pairs: tl.tensor,
    fading: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    """`recency`, if any, counts each token 2 ** `fading` times as much as the next."""
    expert, lanes = tl.program_id(0), tl.arange(0, _SCANNED_PAIRS)
    before, uses = tl.zeros(lanes.shape, tl.int32), tl.zeros(lanes.shape, tl.int32)
    recent = tl.zeros(lanes.shape, tl.float32)
    for first in range(0, pairs, _SCANNED_PAIRS):
        chosen = tl.load(routed + first + lanes, first + lanes < pairs, 1 << 30)
        before += (chosen < expert).to(tl.int32)
        uses += (chosen == expert).to(tl.int32)
        if recency is not None:
            age = (pairs - 1 - first - lanes) // TOP_K
            recent += tl.where(chosen == expert, tl.exp2(fading * age), 0.0)
    tl.store(groups.counts + expert, tl.sum(uses))
    if recency is not None:
        tl.store(recency + expert, tl.sum(recent))
    if groups.pairs is not None:
        # Each lane has a run of places, in any fixed order.
        start = tl.sum(before)
        tl.store(groups.starts + expert, start)
        places = start + tl.cumsum(uses) - uses
        for first in range(0, pairs, _SCANNED_PAIRS):
            mine = tl.load(routed + first + lanes, first + lanes < pairs, -1) == expert
            tl.store(groups.pairs + places, first + lanes, mine)
            places += mine.to(tl.int32)


@triton.jit
def group_tile(
    groups: Groups,
    waves: tl.tensor,
    wave: tl.tensor,
    tile: tl.tensor,
    EXPERTS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """A tile's expert, or EXPERTS if the wave has fewer; its pairs; and which of them count."""
    ids = tl.arange(0, triton.next_power_of_2(EXPERTS))
    counts = tl.load(groups.counts + ids, ids < EXPERTS, 0)
    tiles = tl.where(tl.load(waves + ids, ids < EXPERTS, 0) == wave, tl.cdiv(counts, TOKENS), 0)
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.minimum(tl.sum(earlier.to(tl.int32)), EXPERTS)
    place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
    exists = expert < EXPERTS
    wanted = place < tl.load(groups.counts + expert, exists, 0)
    pairs = tl.load(groups.pairs + tl.load(groups.starts + expert, exists, 0) + place, wanted, 0)
    return expert, pairs, wanted


@triton.jit(do_not_specialize=["wave"])
def grouped_gated_kernel(
    groups: Groups,
    table: tl.tensor,
    waves: tl.tensor,
    wave: tl.tensor,
    x: Operand,
    codebooks: tl.tuple,
    vectors: ExpertVectors,
    out: Operand,
    LAYOUT: tl.constexpr,
    TYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile, first = tl.program_id(1), tl.program_id(0) * TILE.rows
    expert, pairs, wanted = group_tile(groups, waves, wave, tile, LAYOUT.experts, TILE.tokens)
    if expert < LAYOUT.experts:
        address = tl.load(table + expert)
        gated_rows(
            x, expert, address, codebooks, vectors, pairs, wanted, first, out, LAYOUT, TYPES, TILE
        )


@triton.jit
def store_results(
    results: tl.tensor,
    y: tl.tensor,
    weights: tl.tensor,
    pairs: tl.tensor,
    wanted: tl.tensor,
    rows: tl.tensor,
    HIDDEN: tl.constexpr,
) -> None:
    """Leave some rows of the wanted pairs' results for `combine_kernel`."""
    y *= RESULT_SCALE * tl.load(weights + pairs)[:, None]
    at = results + pairs[:, None].to(tl.int64) * HIDDEN + rows[None, :]
    tl.store(at, to_half(y), wanted[:, None] & (rows < HIDDEN)[None, :])


@triton.jit(do_not_specialize=["wave"])
def grouped_down_kernel(
    groups: Groups,
    table: tl.tensor,
    waves: tl.tensor,
    wave: tl.tensor,
    inner: Operand,
    codebook: tl.tensor,
    vectors: ExpertVectors,
    weights: tl.tensor,
    results: tl.tensor,
    LAYOUT: tl.constexpr,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    HIDDEN: tl.constexpr = LAYOUT.hidden
    tile, rows = tl.program_id(1), tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
    expert, pairs, wanted = group_tile(groups, waves, wave, tile, LAYOUT.experts, TILE.tokens)
    if expert < LAYOUT.experts:
        addresses = row_addresses(tl.load(table + expert) + LAYOUT.down_at, rows, HIDDEN, TYPE)
        x_rows = tl.where(wanted, pairs, -1)
        y = product(inner, x_rows, addresses, codebook.to(tl.int64), TYPE, TILE)
        y = finish_down(y, vectors, expert, rows[None, :], HIDDEN)
        store_results(results, y, weights, pairs, wanted, rows, HIDDEN)


@triton.jit(do_not_specialize=["prompt_choices", "collects"])
def combine_kernel(
    results: tl.tensor,
    owned: tl.tensor,
    routed: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    carry: tl.tensor,
    prompt_choices: tl.tensor,
    collects: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COMBINED_COLUMNS + tl.arange(0, _COMBINED_COLUMNS)
    now, later = tl.zeros(columns.shape, tl.float32), tl.zeros(columns.shape, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        held = (tl.load(owned + tl.load(routed + pair)) != 0) & (columns < HIDDEN)
        result = tl.load(results + pair * HIDDEN + columns, held, 0.0).to(tl.float32)
        now += tl.where(choice < prompt_choices, result, 0.0)
        later += tl.where(choice < prompt_choices, 0.0, result)
    scale /= RESULT_SCALE
    at = token * HIDDEN + columns
    add_sums(out, carry, collects, at, columns < HIDDEN, now * scale, later * scale)


def count(routed: torch.Tensor, counts: torch.Tensor) -> Launch:
    """How many tokens chose each expert."""
    return _group(routed, Groups(None, None, counts), None, 0.0)


def _group(
    routed: torch.Tensor, groups: Groups, recency: torch.Tensor | None, fading: float
) -> Launch:
    arguments = routed, groups, recency, routed.numel(), fading
    return launch(group_kernel, (len(groups.counts),), *arguments, TOP_K=routed.shape[1], warps=16)


class Grouped:
    """The launches of one mixture: `sort`, then `wave` for each wave, then `combine`."""

    def __init__(
        self,
        tuning: Tuning,
        workspace: Workspace,
        kind: ExpertType,
        work: Mixture,
        counts: torch.Tensor,
    ) -> None:
        self._tuning, self._kind, self._work = tuning, kind, work
        tokens, layout = len(work.out), kind.layout
        self._sums = work.sum_arguments(workspace)
        self.groups = Groups(
            workspace.buffer("gpu.grouped_pairs", tokens, layout.top_k, "int32"),
            workspace.array("gpu.group_starts", (layout.experts,), "int32"),
            counts,
        )
        self._inner = inner_operand(workspace, kind, tokens)
        width = layout.top_k * layout.hidden
        self.results = workspace.buffer("gpu.expert_results", tokens, width, "float16")

    def sort(self, recency: torch.Tensor | None = None, fading: float = 0.0) -> Launch:
        return _group(self._work.routing.experts, self.groups, recency, fading)

    def tile_tokens(self, pairs_each: float) -> int:
        """How many pairs a tile has, for experts with so many on average."""
        return self._tuning.expert_gemm_for(pairs_each, self._kind.kinds[2]).tokens

    def wave(
        self, table: torch.Tensor, waves: torch.Tensor, number: int, pairs_each: float, tiles: int
    ) -> list[Launch]:
        """`tiles` is at least the number of tiles of pairs that the wave's experts fill."""
        kind, layout, work = self._kind, self._kind.layout, self._work
        gated = self._tuning.expert_gemm_for(pairs_each, kind.kinds[0], gated=True)
        down = self._tuning.expert_gemm_for(pairs_each, kind.kinds[2])
        chosen = self.groups, table, waves, number
        return [
            launch(
                grouped_gated_kernel,
                (ceil_div(layout.inner, gated.rows), tiles),
                *(*chosen, work.x, kind.codebooks[:2], kind.vectors, self._inner),
                LAYOUT=layout,
                TYPES=kind.kinds[:2],
                **gated.options,
            ),
            launch(
                grouped_down_kernel,
                (ceil_div(layout.hidden, down.rows), tiles),
                *(*chosen, self._inner, kind.codebooks[2], kind.vectors),
                *(work.routing.weights, self.results),
                LAYOUT=layout,
                TYPE=kind.kinds[2],
                **down.options,
            ),
        ]

    def every_wave(self, table: torch.Tensor, waves: torch.Tensor) -> list[Launch]:
        """Empty launches of all the kernels that `wave` can give, so that they compile early."""
        sizes = {self.tile_tokens(1 << power): 1 << power for power in range(14)}.values()
        return [each for size in sizes for each in self.wave(table, waves, 1, size, 0)]

    def combine(self, owned: torch.Tensor) -> Launch:
        """Add up the results of the experts whose entry in `owned` is not 0."""
        work, layout = self._work, self._kind.layout
        return launch(
            combine_kernel,
            (len(work.out), ceil_div(layout.hidden, _COMBINED_COLUMNS.value)),
            *(self.results, owned, work.routing.experts, float(work.scale), *self._sums),
            HIDDEN=layout.hidden,
            TOP_K=layout.top_k,
        )
