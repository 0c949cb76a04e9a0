"""The experts that lie in VRAM. A pair is one choice of one token: token * top_k + choice."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.decoders import RowType
from engine.kernels.gpu.dense import gated_tile, row_addresses
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand, store_operand
from engine.kernels.gpu.products import gemv, product
from engine.kernels.gpu.ptx import load_words
from engine.kernels.gpu.tiles import Tuning, ceil_div
from engine.kernels.ops import SMALL_STEP, Routing

_SCANNED_PAIRS = tl.constexpr(1024)
_COMBINED_COLUMNS = tl.constexpr(1024)


@dataclass(frozen=True)
class SlotLayout:
    """A slot holds one expert's three matrices as they lie in the file, the gate first."""

    experts: int
    top_k: int
    up_at: int
    down_at: int
    size: int


@dataclass(frozen=True)
class Slots:
    data: torch.Tensor  # [slots, layout.size]
    table: torch.Tensor  # int32 [experts]: the slot, or -1
    layout: SlotLayout
    # For gate, up and down.
    kinds: tuple[RowType, ...]
    codebooks: tuple[torch.Tensor, ...]


class Groups(NamedTuple):
    """The pairs, sorted by expert."""

    pairs: torch.Tensor
    starts: torch.Tensor
    counts: torch.Tensor  # 0 for an expert with no slot


@triton.jit(do_not_specialize=["pairs"])
def group_kernel(routed: tl.tensor, table: tl.tensor, groups: Groups, pairs: tl.tensor) -> None:
    expert, lanes = tl.program_id(0), tl.arange(0, _SCANNED_PAIRS)
    start, count = 0, 0
    if tl.load(table + expert) >= 0:
        for first in range(0, pairs, _SCANNED_PAIRS):
            chosen = tl.load(routed + first + lanes, first + lanes < pairs, expert)
            start += tl.sum((chosen < expert).to(tl.int32))
        for first in range(0, pairs, _SCANNED_PAIRS):
            mine = tl.load(routed + first + lanes, first + lanes < pairs, -1) == expert
            places = start + count + tl.cumsum(mine.to(tl.int32)) - 1
            tl.store(groups.pairs + places, first + lanes, mine)
            count += tl.sum(mine.to(tl.int32))
    tl.store(groups.starts + expert, start)
    tl.store(groups.counts + expert, count)


@triton.jit
def _group_tile(
    groups: Groups, table: tl.tensor, EXPERTS: tl.constexpr, TOKENS: tl.constexpr
) -> tl.tuple:
    """This program's slot, or -1 if there are fewer tiles; its pairs; and which of them count."""
    ids, tile = tl.arange(0, triton.next_power_of_2(EXPERTS)), tl.program_id(1)
    tiles = tl.cdiv(tl.load(groups.counts + ids, ids < EXPERTS, 0), TOKENS)
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    place = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TOKENS + tl.arange(0, TOKENS)
    exists = expert < EXPERTS
    wanted = place < tl.load(groups.counts + expert, exists, 0)
    pairs = tl.load(groups.pairs + tl.load(groups.starts + expert, exists, 0) + place, wanted, 0)
    return tl.load(table + expert, exists, -1), pairs, wanted


@triton.jit
def expert_gated_kernel(
    x: Operand,
    slots: tl.tensor,
    table: tl.tensor,
    codebooks: tl.tuple,
    routed: tl.tensor,
    groups: Groups,
    out: Operand,
    INNER: tl.constexpr,
    LAYOUT: tl.constexpr,
    TYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if groups is None:
        slot = tl.load(table + tl.load(routed + tl.program_id(1)))
        pairs = tl.program_id(1) + tl.arange(0, 1)
        wanted = pairs >= 0
    else:
        slot, pairs, wanted = _group_tile(groups, table, LAYOUT.experts, TILE.tokens)
    if slot >= 0:
        gate, first = slots + slot.to(tl.int64) * LAYOUT.size, tl.program_id(0) * TILE.rows
        matrices, x_rows = (gate, gate + LAYOUT.up_at), tl.where(wanted, pairs // LAYOUT.top_k, -1)
        y = gated_tile(x, x_rows, matrices, codebooks, first, INNER, TYPES, TILE)
        store_operand(out, y, pairs, wanted, first, INNER, INNER)


@triton.jit
def expert_down_kernel(
    inner: Operand,
    slots: tl.tensor,
    table: tl.tensor,
    codebook: tl.tensor,
    routed: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    HIDDEN: tl.constexpr,
    LAYOUT: tl.constexpr,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Add a tile of rows of all of one token's experts."""
    token, rows = tl.program_id(1), tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
    choice = tl.arange(0, TILE.tokens)[:, None]
    pairs = token * LAYOUT.top_k + tl.minimum(choice, LAYOUT.top_k - 1)
    expert = load_words((routed + pairs).to(tl.int64), 1)[0]
    weight = load_words((weights + pairs).to(tl.int64), 1)[0].to(tl.float32, bitcast=True)
    slot = load_words((table + expert).to(tl.int64), 1)[0]
    held = (slot >= 0) & (choice < LAYOUT.top_k)
    # An absent expert reads the first row of the first slot, which stays in the cache.
    down = slots.to(tl.int64) + LAYOUT.down_at + tl.where(held, slot, 0).to(tl.int64) * LAYOUT.size
    addresses = row_addresses(down, tl.where(held, rows[None, :], 0), HIDDEN, TYPE)
    y = gemv(inner, pairs[:, :, None], addresses[:, :, None], codebook.to(tl.int64), TYPE, TILE)
    total, at = tl.sum(tl.where(held, weight * y, 0.0), 0), out + token * HIDDEN + rows
    tl.store(at, tl.load(at, rows < HIDDEN) + scale * total, rows < HIDDEN)


@triton.jit
def grouped_down_kernel(
    inner: Operand,
    slots: tl.tensor,
    table: tl.tensor,
    codebook: tl.tensor,
    groups: Groups,
    results: tl.tensor,
    HIDDEN: tl.constexpr,
    LAYOUT: tl.constexpr,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slot, pairs, wanted = _group_tile(groups, table, LAYOUT.experts, TILE.tokens)
    if slot >= 0:
        down = slots + slot.to(tl.int64) * LAYOUT.size + LAYOUT.down_at
        rows = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
        addresses = row_addresses(down, rows, HIDDEN, TYPE)
        y = product(
            inner, tl.where(wanted, pairs, -1), addresses, codebook.to(tl.int64), TYPE, TILE
        )
        at = results + pairs[:, None].to(tl.int64) * HIDDEN + rows[None, :]
        tl.store(at, y, wanted[:, None] & (rows < HIDDEN)[None, :])


@triton.jit
def combine_kernel(
    results: tl.tensor,
    table: tl.tensor,
    routed: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    HIDDEN: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COMBINED_COLUMNS + tl.arange(0, _COMBINED_COLUMNS)
    total = tl.zeros(columns.shape, tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        held = (tl.load(table + tl.load(routed + pair)) >= 0) & (columns < HIDDEN)
        total += tl.load(weights + pair) * tl.load(results + pair * HIDDEN + columns, held, 0.0)
    at = out + token * HIDDEN + columns
    tl.store(at, tl.load(at, columns < HIDDEN) + scale * total, columns < HIDDEN)


def mix(
    tuning: Tuning,
    workspace: Workspace,
    x: Operand,
    slots: Slots,
    routing: Routing,
    scale: float,
    out: torch.Tensor,
) -> list[Launch]:
    (tokens, hidden), layout, down = out.shape, slots.layout, slots.kinds[2]
    pairs = tokens * layout.top_k
    inner = workspace.operand("gpu.expert_inner", tokens, layout.top_k * down.inputs)
    if tokens > SMALL_STEP or down.quantised:
        inner = inner._replace(floats=None)

    def gated(groups: Groups | None, tiles: int) -> Launch:
        tile = tuning.expert_gemm_for(0, down, True) if groups else tuning.gated(1, slots.kinds[0])
        return launch(
            expert_gated_kernel,
            (ceil_div(down.inputs, tile.rows), tiles),
            *(x, slots.data, slots.table, slots.codebooks[:2], routing.experts, groups, inner),
            INNER=down.inputs,
            LAYOUT=layout,
            TYPES=slots.kinds[:2],
            **tile.options,
        )

    tile = (
        tuning.expert_gemm_for(0, down)
        if tokens > SMALL_STEP
        else tuning.expert_down(layout.top_k, down)
    )
    row_tiles = ceil_div(hidden, tile.rows)
    reads = inner, slots.data, slots.table, slots.codebooks[2]
    sums = routing.experts, routing.weights, out, float(scale)

    def project(kernel: object, tiles: int, *arguments: object) -> Launch:
        return launch(
            kernel,
            (row_tiles, tiles),
            *(*reads, *arguments),
            HIDDEN=hidden,
            LAYOUT=layout,
            TYPE=down,
            **tile.options,
        )

    if tokens <= SMALL_STEP:
        return [gated(None, pairs), project(expert_down_kernel, tokens, *sums)]
    groups = Groups(
        workspace.buffer("gpu.grouped_pairs", tokens, layout.top_k, "int32"),
        workspace.array("gpu.group_starts", (layout.experts,), "int32"),
        workspace.array("gpu.group_counts", (layout.experts,), "int32"),
    )
    results = workspace.buffer("gpu.expert_results", tokens, layout.top_k * hidden)
    # The most tiles that any routing can need, since the host never learns this one.
    tiles = min(pairs, pairs // tile.tokens + len(slots.data))
    return [
        launch(group_kernel, (layout.experts,), routing.experts, slots.table, groups, pairs),
        gated(groups, tiles),
        project(grouped_down_kernel, tiles, groups, results),
        launch(
            combine_kernel,
            (tokens, ceil_div(hidden, _COMBINED_COLUMNS.value)),
            *(results, slots.table, *sums),
            HIDDEN=hidden,
            TOP_K=layout.top_k,
        ),
    ]
