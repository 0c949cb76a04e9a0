"""Scoring a sequence's index keys for each token, and keeping the best."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace, round_up
from engine.kernels.gpu.operands import to_half
from engine.kernels.gpu.pooling import KeyShape, angles_of, key_starts, normed, turned
from engine.kernels.gpu.selected_rows import Choice, dense_tokens
from engine.kernels.gpu.softmax import BATCH, batch_arguments, load_rows
from engine.kernels.gpu.tiles import ceil_div
from engine.kernels.gpu.workspace import ranks_array
from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP, Batch, IndexHeads

_SCORED_KEYS, _RANKED_KEYS = tl.constexpr(64), tl.constexpr(4096)
# About this many programs score keys at once, and none shares a token's with more than the second.
_PROGRAMS, _MOST_SPLITS = 1024, 128
_LOWEST = tl.constexpr(-(2**31))


class Queries(NamedTuple):
    heads: torch.Tensor
    rotation: torch.Tensor
    weights: torch.Tensor | None
    norm: torch.Tensor | None
    eps: float


@triton.jit(do_not_specialize=["start", *BATCH])
def score_kernel(
    x: Queries,
    keys: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    ranks: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    HEADS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    KEPT: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """One split of a token's keys. Ranks are integers in the order of the scores."""
    token, begin = start + tl.program_id(0), tl.program_id(1) * _SCORED_KEYS
    count = (tl.load(index + token) + 1) // K.group
    if (count > KEPT) & (begin < count):
        head = tl.arange(0, max(16, triton.next_power_of_2(HEADS)))
        starts = x.heads + (token.to(tl.int64) * HEADS + head) * K.size
        floats = load_rows(starts, head < HEADS, K.size).to(tl.float32)
        if x.norm is not None:
            floats = normed(floats, x.norm, x.eps, K.size)
        queries = to_half(turned(floats, angles_of(x.rotation, token, K), K))
        if x.weights is not None:
            weights = tl.load(x.weights + (token + 1) * WEIGHTS - HEADS + head, head < HEADS, 0.0)
        pages = table + tl.load(sequence + token) * table_width
        out = ranks + tl.program_id(0).to(tl.int64) * stride
        for first in range(begin, count, tl.num_programs(1) * _SCORED_KEYS):
            number = first + tl.arange(0, _SCORED_KEYS)
            seen = number < count
            rows = load_rows(key_starts(keys, pages, number, seen, K), seen, K.size)
            products = tl.maximum(tl.dot(rows, queries.T), 0.0)
            if x.weights is not None:
                products *= weights[None, :]
            bits = tl.sum(products, 1).to(tl.int32, bitcast=True)
            tl.store(out + number, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), seen)


@triton.jit(do_not_specialize=["index", "start"])
def keep_best_kernel(
    ranks: tl.tensor,
    stride: tl.tensor,
    index: tl.tensor,
    selected: tl.tensor,
    start: tl.tensor,
    KEPT: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Find the lowest rank that one token keeps, two bits at a time, then list those it keeps."""
    token, block = start + tl.program_id(0), tl.arange(0, _RANKED_KEYS)
    count = (tl.load(index + token) + 1) // GROUP
    if count > KEPT:
        own = ranks + tl.program_id(0).to(tl.int64) * stride + block
        least, step = tl.full((), _LOWEST, tl.int32), tl.full((), 2**30, tl.int32)
        # How many ranks reach `least`, and how many lie above what it may still become.
        reach, above = count, count * 0
        while (step > 0) & (reach > KEPT):
            bounds = least + step, least + step + step, least + step + step + step
            low, middle, high = block * 0, block * 0, block * 0
            for first in range(0, count, _RANKED_KEYS):
                rank = tl.load(own + first, first + block < count, _LOWEST)
                low += (rank >= bounds[0]).to(tl.int32)
                middle += (rank >= bounds[1]).to(tl.int32)
                high += (rank >= bounds[2]).to(tl.int32)
            reaching = tl.sum(low), tl.sum(middle), tl.sum(high)
            for i in tl.static_range(3):
                enough = reaching[i] >= KEPT
                least = tl.where(enough, bounds[i], least)
                reach = tl.where(enough, reaching[i], reach)
                above = tl.where(enough, above, tl.maximum(above, reaching[i]))
            step >>= 2
        equals = tl.where(reach > KEPT, KEPT - above, KEPT)
        out = selected + token.to(tl.int64) * KEPT
        for first in range(0, count, _RANKED_KEYS):
            seen = first + block < count
            rank = tl.load(own + first, seen, _LOWEST)
            equal = (seen & (rank == least)).to(tl.int32)
            kept = (rank > least) | ((equal > 0) & (tl.cumsum(equal) <= equals))
            tl.store(out + tl.cumsum(kept.to(tl.int32)) - 1, first + block, kept)
            out += tl.sum(kept.to(tl.int32))
            equals -= tl.sum(equal)


def select_keys(
    workspace: Workspace,
    queries: torch.Tensor,
    weights: torch.Tensor,
    heads: IndexHeads,
    pages: torch.Tensor,
    batch: Batch,
) -> list[Launch]:
    (tokens, kept), keys, small = batch.selected.shape, heads.keys, len(queries) <= SMALL_STEP
    most = batch.page_table.shape[1] * PAGE_TOKENS // keys.group
    ranks = (workspace.array if small else workspace.scratch)(*ranks_array(most, small))
    own_weights = weights if heads.weighted else None
    x = Queries(queries, batch.rotation, own_weights, heads.query_norm, float(keys.eps))

    def select(run: range, stride: int) -> list[Launch]:
        splits = min(_MOST_SPLITS, ceil_div(_PROGRAMS, max(1, len(run))))
        return [
            launch(
                score_kernel,
                (len(run), splits),
                *(x, pages, *batch_arguments(batch), ranks, stride, run.start),
                HEADS=heads.queries,
                WEIGHTS=weights.shape[1],
                KEPT=kept,
                K=KeyShape.of(keys, batch),
                stages=2,
            ),
            launch(
                keep_best_kernel,
                (len(run),),
                *(ranks, stride, batch.index, batch.selected, run.start),
                KEPT=kept,
                GROUP=keys.group,
                warps=16,
            ),
        ]

    if small:
        return select(range(tokens), ranks.shape[1])
    launches = []
    for span, length in zip(batch.spans, batch.lengths, strict=True):
        choosing = span[dense_tokens(span, length, Choice(kept, keys.group)) :]
        stride = round_up(length // keys.group + 1, 16)
        wave = ranks.numel() // stride
        for first in range(0, len(choosing), wave):
            launches += select(choosing[first : first + wave], stride)
    # An empty run only compiles the kernels, so that any large step warms up all of them.
    return launches or select(range(0), 16)
