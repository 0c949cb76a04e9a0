"""Attention over one cached row a token. `latent_rows` has their layout.

Short spans absorb the key matrices into their queries, and all heads then read the rows as they
are. Long ones expand the rows into heads: see `latent_expansion`.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.gpu import latent_expansion
from engine.kernels.gpu.dense import row_addresses
from engine.kernels.gpu.kv_tables import FLOAT16, spread
from engine.kernels.gpu.latent_rows import (
    Projected,
    Shape,
    cached_rows,
    load_latents,
    load_turned,
    query_starts,
    store_latents,
    turn,
)
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand, store_operand, to_half
from engine.kernels.gpu.products import gemm
from engine.kernels.gpu.ptx import await_inputs, prefetch
from engine.kernels.gpu.selected_rows import Choice, attended_count, attended_rows, dense_tokens
from engine.kernels.gpu.softmax import (
    BATCH,
    PAGE,
    base_two,
    batch_arguments,
    empty_softmax,
    finish,
    fold,
    load_rows,
    runs,
    split_shares,
    store_rows,
)
from engine.kernels.gpu.tiles import Tuning, ceil_div
from engine.kernels.gpu.workspace import ABSORBED_TOKENS, absorbed_arrays
from engine.kernels.ops import SMALL_STEP, Batch, LatentHeads


class Absorbed(NamedTuple):
    """For each token of a launch. `workspace.absorbed_arrays` has the sizes."""

    queries: torch.Tensor  # [heads, latent + rotated]
    means: torch.Tensor  # [splits, heads, latent]
    weights: torch.Tensor  # [splits, heads]


@triton.jit(do_not_specialize=["start", "stop", *BATCH])
def absorb_kernel(
    x: Projected,
    kv: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    matrix: tl.tensor,
    codebook: tl.tensor,
    parts: Absorbed,
    start: tl.tensor,
    stop: tl.tensor,
    S: tl.constexpr,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile of one head's absorbed queries. Before those come programs that store a row each."""
    TILES: tl.constexpr = (S.latent + TILE.rows - 1) // TILE.rows
    first, program = start + tl.program_id(1) * TILE.tokens, tl.program_id(0) - TILE.tokens
    if program < 0:
        await_inputs()
        if first + tl.program_id(0) < stop:
            stored = first + tl.program_id(0)
            store_latents(x, kv, index, table + tl.load(sequence + stored) * table_width, stored, S)
    else:
        head, tile = program // TILES, program % TILES
        token, rows = first + tl.arange(0, TILE.tokens), tile * TILE.rows + tl.arange(0, TILE.rows)
        addresses = row_addresses(matrix, head * S.latent + rows, S.heads * S.latent, TYPE)
        prefetch(addresses[:, None], TYPE.row_bytes)
        await_inputs()
        real = tl.minimum(token, stop - 1)
        starts = query_starts(x, real, head, S)
        y = gemm(starts, token < stop, addresses, codebook.to(tl.int64), TYPE, TILE)
        out = parts.queries + ((token - start) * S.heads + head) * (S.latent + S.rotated)
        tl.store(out[:, None] + rows, to_half(y), (token < stop)[:, None] & (rows < S.latent))
        if S.rotated > 0 and tile == 0:
            store_rows(out + S.latent, turn(x, starts + S.plain, real, S), token < stop, S.rotated)


@triton.jit(do_not_specialize=["start", *BATCH])
def latent_decode_kernel(
    kv: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    selected: tl.tensor,
    parts: Absorbed,
    start: tl.tensor,
    scale: tl.tensor,
    CHOICE: tl.constexpr,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A tile of one token's heads, over one split of the keys."""
    head = tl.program_id(0) * TILE.queries + tl.arange(0, TILE.queries)
    split, splits, token = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    last = tl.load(index + start + token)
    pages = table + tl.load(sequence + start + token) * table_width
    begin, stride, key = split * TILE.keys, splits * TILE.keys, tl.arange(0, TILE.keys)
    if begin <= last:
        page = tl.load(pages + begin // PAGE)
        if S.bits == FLOAT16:
            block = cached_rows(kv, page, begin, tl.zeros_like(begin), S)[0]
            prefetch(block, TILE.keys * (S.latent + S.rotated) * 2)
        await_inputs()
        starts = parts.queries + (token * S.heads + head) * (S.latent + S.rotated)
        absorbed = to_half(spread(load_rows(starts, head < S.heads, S.latent), S.latent, S.bits))
        if S.rotated:
            turned = load_rows(starts + S.latent, head < S.heads, S.rotated)
            turned = to_half(spread(turned, S.rotated, S.rotated_bits))
        state = empty_softmax(TILE.queries, S.latent)
        for first in range(begin, attended_count(last, CHOICE), stride):
            if selected is None:
                at = cached_rows(kv, page, first, key, S)
                page = tl.load(pages + (first + stride) // PAGE, first + stride <= last, 0)
                written = first + key <= last
            else:
                chosen = attended_rows(selected, start + token, last, pages, first + key, CHOICE)
                at, written = cached_rows(kv, chosen[0], chosen[1], 0 * key, S), chosen[2]
            latents = load_latents(at, written, S)
            scores = None
            if S.rotated:
                scores = tl.dot(turned, load_turned(at, written, S).T)
            scores = tl.where(written[None, :], tl.dot(absorbed, latents.T, scores), -float("inf"))
            state = fold(state, scores, scale, latents)
        means, weights = finish(state)
        means = spread(means, S.latent, S.bits)
        row = (token * splits + split) * S.heads + head
        store_rows(parts.means + row * S.latent, means.to(tl.float16), head < S.heads, S.latent)
        tl.store(parts.weights + row, weights, head < S.heads)


@triton.jit(do_not_specialize=["index", "start", "stop"])
def latent_values_kernel(
    index: tl.tensor,
    matrix: tl.tensor,
    codebook: tl.tensor,
    parts: Absorbed,
    out: Operand,
    start: tl.tensor,
    stop: tl.tensor,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    S: tl.constexpr,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Multiply every split's mean by a tile of one head's values, and then merge the splits."""
    TOKENS: tl.constexpr = TILE.tokens // SPLITS
    head, first = tl.program_id(1), tl.program_id(1) * S.outputs + tl.program_id(0) * TILE.rows
    addresses = row_addresses(matrix, first + tl.arange(0, TILE.rows), S.heads * S.outputs, TYPE)
    prefetch(addresses[:, None], TYPE.row_bytes)
    part = tl.program_id(2) * TILE.tokens + tl.arange(0, TILE.tokens)
    owner = start + part // SPLITS
    used = part % SPLITS * KEYS <= tl.load(index + owner, owner < stop, -1)
    await_inputs()
    weights = tl.load(parts.weights + part * S.heads + head, used, 0.0)
    means = parts.means + (part * S.heads + head) * S.latent
    y = gemm(means, used, addresses, codebook.to(tl.int64), TYPE, TILE)
    by_token: tl.constexpr = TOKENS, SPLITS, 1
    shares = split_shares(tl.reshape(weights, by_token), tl.reshape(used, by_token), 1)
    merged = tl.sum(tl.reshape(y, (TOKENS, SPLITS, TILE.rows)) * shares, 1)
    token = start + tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    store_operand(
        out, merged, token, token < stop, first, (head + 1) * S.outputs, S.heads * S.outputs
    )


def expansion_is_cheaper(heads: LatentHeads, tokens: int, length: int) -> bool:
    """By multiplications. Expanding costs as much for each earlier token as absorbing does for a
    new one, and makes each pair of a query and a key cheaper."""
    each = heads.latent * (heads.plain + heads.value)
    saved = 2 * heads.latent - heads.plain - heads.value
    # Absorbed attention reads the keys anew for each token, and runs at about half the rate.
    pairs = 2 * tokens * (length - tokens // 2)
    return tokens > SMALL_STEP and (length - tokens) * each <= pairs * max(saved, heads.latent)


def attend(
    tuning: Tuning,
    workspace: Workspace,
    queries: torch.Tensor,
    latents: torch.Tensor,
    heads: LatentHeads,
    kv: torch.Tensor,
    batch: Batch,
    out: Operand,
) -> list[Launch]:
    shape, tokens = Shape.of(heads, latents.shape[1]), len(queries)
    x = Projected(queries, latents, batch.rotation, heads.latent_norm, float(heads.eps))
    small, pages = tokens <= SMALL_STEP, batch_arguments(batch)
    take = workspace.array if small else workspace.scratch
    sizes = absorbed_arrays(heads.queries, heads.latent, heads.rotated, small)
    parts = Absorbed(*(take(*each) for each in sizes))
    keys, values, flash = heads.keys, heads.values, tuning.latent_decode
    if shape.bits != FLOAT16.value:  # shared memory then holds a block packed, and twice decoded
        flash = replace(flash, keys=16)
    splits, choice = tuning.latent_splits(tokens), Choice.of(batch, heads.selected_group)
    selected = batch.selected if choice else None

    def absorbed(run: range) -> list[Launch]:
        first, last = tuning.absorb_gemm, tuning.latent_values_gemm
        tiles = heads.queries * ceil_div(heads.latent, first.rows)
        return [
            launch(
                absorb_kernel,
                (first.tokens + tiles, ceil_div(len(run), first.tokens)),
                *(x, kv, *pages, keys.data, keys.codebook, parts, run.start, run.stop),
                S=shape,
                TYPE=keys.kind,
                **first.options,
                early=True,
            ),
            launch(
                latent_decode_kernel,
                (ceil_div(heads.queries, flash.queries), splits, len(run)),
                *(kv, *pages, selected, parts, run.start, base_two(heads.scale)),
                CHOICE=choice,
                S=shape,
                **flash.options,
                early=True,
            ),
            launch(
                latent_values_kernel,
                (
                    ceil_div(heads.value, last.rows),
                    heads.queries,
                    ceil_div(len(run) * splits, last.tokens),
                ),
                *(batch.index, values.data, values.codebook, parts, out, run.start, run.stop),
                KEYS=flash.keys,
                SPLITS=splits,
                S=shape,
                TYPE=values.kind,
                **last.options,
                early=True,
            ),
        ]

    if small:
        return absorbed(range(tokens))
    launches, brief = [], []
    for span, length in zip(batch.spans, batch.lengths, strict=True):
        # Only tokens that attend to everything can share expanded keys.
        dense = dense_tokens(span, length, choice)
        if expansion_is_cheaper(heads, dense, seen := length - len(span) + dense):
            arguments = x, shape, heads, kv, batch, out, span[:dense], seen
            launches += latent_expansion.attend(tuning, workspace, *arguments)
            span = span[dense:]
        if span:
            brief.append(span)
    # An empty run only compiles the kernels, so that a first prompt warms up all of them.
    for run in runs(brief, ABSORBED_TOKENS) or [range(0)]:
        launches += absorbed(run)
    return launches
