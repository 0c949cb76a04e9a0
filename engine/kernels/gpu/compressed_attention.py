"""Attention to a window of recent rows and to pooled keys, all of which are their own values.

A slot holds the last window - 1 rows as float16, oldest first.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand, store_operand, to_half
from engine.kernels.gpu.pooling import KeyShape, angles_of, key_starts, normed, pass_ending, turned
from engine.kernels.gpu.recurrent import read_pass
from engine.kernels.gpu.selected_rows import selected_groups
from engine.kernels.gpu.softmax import (
    BATCH,
    base_two,
    batch_arguments,
    empty_softmax,
    finish,
    fold,
    load_rows,
    split_shares,
    store_rows,
    with_sinks,
)
from engine.kernels.gpu.tiles import ceil_div
from engine.kernels.gpu.workspace import compressed_arrays
from engine.kernels.ops import SMALL_STEP, Batch, CompressedHeads, Pooling

_HEADS, _KEYS = tl.constexpr(16), tl.constexpr(32)  # that a program takes at a time
_MOST_SPLITS = 16


@dataclass(frozen=True)
class Shape:
    heads: int
    window: int
    kept: int  # pooled keys that a token selects, or 0 if it takes all
    rows_width: int


class Projected(NamedTuple):
    queries: torch.Tensor
    rows: torch.Tensor
    rotation: torch.Tensor
    row_norm: torch.Tensor
    sinks: torch.Tensor
    eps: float


class Window(NamedTuple):
    recent: torch.Tensor  # the step's own rows, as they are kept
    states: torch.Tensor
    passes: torch.Tensor


@triton.jit
def _window_starts(
    w: Window, sequence: tl.tensor, rows: tl.tensor, S: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Rows before the pass's first lie in its state."""
    first, _, source, _, _, _ = read_pass(w.passes, sequence)
    kept = w.states + ((source.to(tl.int64) + 1) * (S.window - 1) + rows - first) * K.size
    return tl.where(rows < first, kept, w.recent + rows.to(tl.int64) * K.size)


@triton.jit
def new_row_kernel(x: Projected, w: Window, S: tl.constexpr, K: tl.constexpr) -> None:
    token = tl.program_id(0) + tl.arange(0, 1)
    row = load_rows(x.rows + (token + 1) * S.rows_width - K.size, None, K.size).to(tl.float32)
    row = turned(
        normed(row, x.row_norm, x.eps, K.size), angles_of(x.rotation, tl.program_id(0), K), K
    )
    store_rows(w.recent + token * K.size, to_half(row), token >= 0, K.size)


@triton.jit(do_not_specialize=["index"])
def keep_window_kernel(w: Window, index: tl.tensor, S: tl.constexpr, K: tl.constexpr) -> None:
    """Some rows of a pass's target, or else of its spare slot."""
    back, which = tl.program_id(0) * _KEYS + tl.arange(0, _KEYS) + 1, tl.program_id(1)
    stop, slot, length = pass_ending(w.passes, index, which, tl.program_id(2) == 1)
    wanted = (back < S.window) & (back <= length)
    rows = load_rows(_window_starts(w, which, stop - back, S, K), wanted, K.size)
    store_rows(w.states + ((slot + 1) * (S.window - 1) - back) * K.size, rows, wanted, K.size)


@triton.jit(do_not_specialize=BATCH)
def compressed_kernel(
    x: Projected,
    w: Window,
    keys: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    selected: tl.tensor,
    parts: tl.tuple,
    out: Operand,
    scale: tl.tensor,
    S: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Some of a token's heads, over one split of its rows. Without `parts` there is only one."""
    token, head = tl.program_id(0), tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)
    split, splits, real = tl.program_id(2), tl.num_programs(2), head < S.heads
    seen, which = tl.load(index + token) + 1, tl.load(sequence + token)
    near, pooled = tl.minimum(seen, S.window), seen // K.group
    count = near
    if keys is not None:
        count += tl.minimum(pooled, S.kept) if S.kept else pooled
    starts = x.queries + (token.to(tl.int64) * S.heads + head) * K.size
    query = normed(load_rows(starts, real, K.size).to(tl.float32), None, x.eps, K.size)
    query = to_half(turned(query, angles_of(x.rotation, token, K), K))
    sinks = tl.load(x.sinks + head, real, 0.0)
    state = with_sinks(empty_softmax(_HEADS, K.size), sinks, split == 0)
    for first in range(split * _KEYS, count, splits * _KEYS):
        places = first + tl.arange(0, _KEYS)
        number, exists = places - near, places < count
        at = _window_starts(w, which, token + 1 + number, S, K)
        if keys is not None:
            far, chosen = exists & (number >= 0), tl.maximum(number, 0)
            if S.kept:
                chosen = selected_groups(selected, token, pooled, chosen, S.kept)
            at = tl.where(far, key_starts(keys, table + which * table_width, chosen, far, K), at)
        rows = load_rows(at, exists, K.size)
        scores = tl.where(exists[None, :], tl.dot(query, rows.T), -float("inf"))
        state = fold(state, scores, scale, rows)
    means, weights = finish(state)
    means = turned(means, angles_of(x.rotation, token, K), K, -1)
    if parts is None:
        store_operand(out, means, token.to(tl.int64) * S.heads + head, real, 0, K.size, K.size)
    else:
        place = (token * S.heads + head) * splits + split
        store_rows(parts[0] + place * K.size, means, real, K.size)
        tl.store(parts[1] + place, weights, real)


@triton.jit
def merge_head_kernel(
    parts: tl.tuple, out: Operand, SPLITS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    places, row = (
        tl.program_id(0) * SPLITS + tl.arange(0, SPLITS),
        tl.program_id(0) + tl.arange(0, 1),
    )
    shares = split_shares(tl.load(parts[1] + places), places >= 0, 0)[:, None]
    merged = tl.sum(shares * load_rows(parts[0] + places * SIZE, None, SIZE), 0, keep_dims=True)
    store_operand(out, merged, row, row >= 0, 0, SIZE, SIZE)


def attend(
    workspace: Workspace,
    queries: torch.Tensor,
    rows: torch.Tensor,
    heads: CompressedHeads,
    window: torch.Tensor,
    pages: torch.Tensor | None,
    batch: Batch,
    out: Operand,
) -> list[Launch]:
    tokens, size, kept = len(queries), heads.size, batch.selected.shape[1] if heads.selects else 0
    turning = range(size - len(heads.rotary), size)
    own = Pooling(size, 1, None, 0.0, turned=turning, interleaved=True, rotary=heads.rotary)
    shapes: dict[str, Any] = {
        "S": Shape(heads.queries, heads.window, kept, rows.shape[1]),
        "K": KeyShape.of(heads.keys or own, batch),
    }
    x = Projected(queries, rows, batch.rotation, heads.row_norm, heads.sinks, float(heads.eps))
    recent = workspace.buffer("gpu.recent_rows", tokens, size, "float16")
    w = Window(recent, window.view(torch.float16), batch.passes)
    parts, splits, merges = None, 1, []
    if tokens <= SMALL_STEP:
        parts = tuple(workspace.array(*each) for each in compressed_arrays(heads.queries, size))
        splits = _MOST_SPLITS if tokens == 1 else len(parts[0]) // SMALL_STEP
        grid = (tokens * heads.queries,)
        merges = [launch(merge_head_kernel, grid, parts, out, SPLITS=splits, SIZE=size)]
    return [
        launch(new_row_kernel, (tokens,), x, w, **shapes, warps=1),
        launch(
            compressed_kernel,
            (tokens, ceil_div(heads.queries, _HEADS.value), splits),
            *(x, w, pages, *batch_arguments(batch), batch.selected if kept else None),
            *(parts, out, base_two(heads.scale)),
            **shapes,
            stages=2,
        ),
        *merges,
        launch(
            keep_window_kernel,
            (ceil_div(heads.window, _KEYS.value), len(batch.passes), 2),
            *(w, batch.index),
            **shapes,
        ),
    ]
