"""Latent attention for long spans: expand the cache into heads, then run flash attention.

Scratch holds a fixed number of (head, token) pairs. A span goes through it a group of heads and a
chunk of keys at a time, and its softmax is carried from chunk to chunk. A quantised chunk is
first decoded into scratch too, once for all those heads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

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
from engine.kernels.gpu.memory import Workspace, round_up
from engine.kernels.gpu.operands import Operand, store_operand, to_half
from engine.kernels.gpu.products import dequantise, gemm, staged
from engine.kernels.gpu.softmax import (
    BATCH,
    PAGE,
    base_two,
    batch_arguments,
    empty_softmax,
    finish,
    fold,
    load_rows,
    store_rows,
)
from engine.kernels.gpu.tiles import Tuning, ceil_div
from engine.kernels.gpu.workspace import LONGEST_CHUNK, decoded_array, expanded_arrays
from engine.kernels.ops import Batch, LatentHeads

_DECODED_ROWS = tl.constexpr(8)


class Expanded(NamedTuple):
    """`workspace.expanded_arrays` has the sizes."""

    keys: torch.Tensor  # [heads, chunk, plain]
    payloads: torch.Tensor  # [heads, chunk, value]; a Triton tuple has `values` of its own
    turned: torch.Tensor  # [chunk, rotated]
    means: torch.Tensor  # [heads, tokens, value]
    weights: torch.Tensor  # [heads, tokens]


@triton.jit(do_not_specialize=["start", *BATCH])
def store_latents_kernel(
    x: Projected,
    kv: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    start: tl.tensor,
    S: tl.constexpr,
) -> None:
    token = start + tl.program_id(0)
    store_latents(x, kv, index, table + tl.load(sequence + token) * table_width, token, S)


@triton.jit(do_not_specialize=["start", "first_key", "length", *BATCH[1:]])
def decode_latents_kernel(
    kv: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    out: tl.tensor,
    start: tl.tensor,
    first_key: tl.tensor,
    length: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Some quantised rows of a chunk, to the float16 rows that they stand for."""
    first, row = tl.program_id(0) * _DECODED_ROWS, tl.arange(0, _DECODED_ROWS)
    pages, index = table + tl.load(sequence + start) * table_width, first_key + first
    place, exists = (
        cached_rows(kv, tl.load(pages + index // PAGE), index, row, S),
        index + row < length,
    )
    out += (first + row) * (S.latent + S.rotated)
    latents = spread(load_latents(place, exists, S), S.latent, S.bits)
    store_rows(out, to_half(latents), exists, S.latent)
    if S.rotated:
        turned = spread(load_turned(place, exists, S), S.rotated, S.rotated_bits)
        store_rows(out + S.latent, to_half(turned), exists, S.rotated)


@triton.jit(do_not_specialize=["start", "first_head", "first_key", "length", "chunk", *BATCH[1:]])
def expand_kernel(
    kv: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    matrices: tl.tuple,
    codebooks: tl.tuple,
    parts: Expanded,
    start: tl.tensor,
    first_head: tl.tensor,
    first_key: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    S: tl.constexpr,
    KEY_TYPE: tl.constexpr,
    VALUE_TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One head's keys or values for a tile of tokens, with zeros past the sequence's end.

    In place of quantised pages, `kv` is the chunk's decoded rows.
    """
    head, key = (
        first_head + tl.program_id(1),
        tl.program_id(2) * TILE.tokens + tl.arange(0, TILE.tokens),
    )
    pages, exists = table + tl.load(sequence + start) * table_width, first_key + key < length
    if S.bits == FLOAT16:
        page = tl.load(pages + (first_key + key) // PAGE, exists, 0)
        rows = cached_rows(kv, page, first_key + key, 0 * key, S)[0]
    else:
        rows = kv + key * (S.latent + S.rotated)
    place = tl.program_id(1) * chunk + key
    if tl.program_id(0) == 0:
        # This matrix is stored for absorbing, so here the sum runs over its rows.
        DEPTH: tl.constexpr = 64 if S.latent % 64 == 0 else 32
        keys = tl.full((TILE.tokens, max(64, triton.next_power_of_2(S.plain))), 0, tl.float32)
        codebook = staged(codebooks[0].to(tl.int64), KEY_TYPE)
        for first in range(0, S.latent, DEPTH):
            own = head * S.latent + first + tl.arange(0, DEPTH)
            addresses = row_addresses(matrices[0], own, S.heads * S.latent, KEY_TYPE)
            weights = dequantise(addresses, 0, codebook, keys.shape[1], KEY_TYPE, tl.float16)
            keys = tl.dot(load_rows(rows + first, exists, DEPTH), weights, keys)
        store_rows(parts.keys + place * S.plain, to_half(keys), key >= 0, S.plain)
        if S.rotated > 0 and tl.program_id(1) == 0:
            turned = load_rows(rows + S.latent, exists, S.rotated)
            store_rows(parts.turned + key * S.rotated, turned, key >= 0, S.rotated)
    else:
        outputs = head * S.outputs + tl.arange(0, triton.next_power_of_2(S.outputs))
        weight_rows = row_addresses(matrices[1], outputs, S.heads * S.outputs, VALUE_TYPE)
        values = gemm(rows, exists, weight_rows, codebooks[1].to(tl.int64), VALUE_TYPE, TILE)
        store_rows(parts.payloads + place * S.outputs, to_half(values), key >= 0, S.outputs)


@triton.jit
def _attend(
    state: tl.tuple,
    query: tl.tuple,
    limits: tl.tensor,
    parts: Expanded,
    base: tl.tensor,
    blocks: tl.tuple,
    scale: tl.tensor,
    S: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """Fold in the chunk's keys from blocks[0] up to blocks[1]; all, if `limits` is None."""
    for first in range(blocks[0], blocks[1], KEYS):
        key = first + tl.arange(0, KEYS)
        scores = tl.dot(query[0], load_rows(parts.keys + (base + key) * S.plain, None, S.plain).T)
        if S.rotated:
            turned = load_rows(parts.turned + key * S.rotated, None, S.rotated)
            scores = tl.dot(query[1], turned.T, scores)
        if limits is not None:
            scores = tl.where(key[None, :] <= limits[:, None], scores, -float("inf"))
        values = load_rows(parts.payloads + (base + key) * S.outputs, None, S.outputs)
        state = fold(state, scores, scale, values)
    return state


@triton.jit(do_not_specialize=["start", "stop", "first_head", "first_key", "length", "chunk"])
def latent_prefill_kernel(
    x: Projected,
    parts: Expanded,
    out: Operand,
    start: tl.tensor,
    stop: tl.tensor,
    first_head: tl.tensor,
    first_key: tl.tensor,
    length: tl.tensor,
    chunk: tl.tensor,
    scale: tl.tensor,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One head for a tile of tokens, over one chunk of keys."""
    head = first_head + tl.program_id(0)
    # The last tokens have the most keys, so they start first.
    first = start + (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE.queries
    token = first + tl.arange(0, TILE.queries)
    rows, wanted = tl.minimum(token, stop - 1), token < stop
    # The first token's own place in the chunk, and the end of what the last one sees.
    least = length - (stop - first) - first_key
    end = least + tl.minimum(TILE.queries, stop - first)
    if end > 0:
        starts = query_starts(x, rows, head, S)
        plain = to_half(load_rows(starts, None, S.plain))
        query = plain, turn(x, starts + S.plain, rows, S) if S.rotated else plain
        carried = tl.program_id(0) * (stop - start) + rows - start
        state = empty_softmax(TILE.queries, S.outputs)
        if first_key > 0:
            earlier = load_rows(parts.means + carried * S.outputs, None, S.outputs)
            state = tl.load(parts.weights + carried), state[1] + 1, earlier
        base = tl.program_id(0) * chunk
        edge = tl.minimum(tl.maximum(least, 0) // TILE.keys * TILE.keys, chunk)
        state = _attend(state, query, None, parts, base, (0, edge), scale, S, TILE.keys)
        limits, blocks = least + rows - first, (edge, tl.minimum(end, chunk))
        means, weights = finish(
            _attend(state, query, limits, parts, base, blocks, scale, S, TILE.keys)
        )
        if end <= chunk:
            column = head * S.outputs
            store_operand(
                out, means, token, wanted, column, column + S.outputs, S.heads * S.outputs
            )
        else:
            store_rows(parts.means + carried * S.outputs, means, wanted, S.outputs)
            tl.store(parts.weights + carried, weights, wanted)


def attend(
    tuning: Tuning,
    workspace: Workspace,
    x: Projected,
    shape: Shape,
    heads: LatentHeads,
    kv: torch.Tensor,
    batch: Batch,
    out: Operand,
    span: range,
    length: int,
) -> list[Launch]:
    sizes = expanded_arrays(heads.queries, heads.plain, heads.rotated, heads.value)
    parts = Expanded(*(workspace.scratch(*each) for each in sizes))
    pages, widest = batch_arguments(batch), max(heads.plain, heads.value)
    tile, flash = tuning.expansion(widest), tuning.latent_prefill.fitting(widest)
    room = min(len(parts.keys), heads.queries * tuning.expanded_tokens)
    weights = (heads.keys.data, heads.values.data), (heads.keys.codebook, heads.values.codebook)
    quantised = shape.bits != FLOAT16.value
    rows = workspace.scratch(*decoded_array(heads.latent + heads.rotated)) if quantised else kv
    launches = [
        launch(store_latents_kernel, (len(span),), x, kv, *pages, span.start, S=shape, warps=1)
    ]
    for offset in range(0, len(span), room):
        piece = span[offset : offset + room]
        seen = length - (span.stop - piece.stop)
        groups = ceil_div(heads.queries, room // round_up(len(piece), tile.tokens))
        group = ceil_div(heads.queries, groups)
        chunk = min(room // group // tile.tokens * tile.tokens, LONGEST_CHUNK)
        for first_head in range(0, heads.queries, group):
            count = min(group, heads.queries - first_head)
            for first_key in range(0, seen, chunk):
                where, keys = (first_head, first_key, seen, chunk), min(chunk, seen - first_key)
                if quantised:
                    grid = (ceil_div(keys, _DECODED_ROWS.value),)
                    arguments = kv, *pages[1:], rows, piece.start, first_key, seen
                    launches.append(launch(decode_latents_kernel, grid, *arguments, S=shape))
                launches += [
                    launch(
                        expand_kernel,
                        (2, count, ceil_div(keys, tile.tokens)),
                        *(rows, *pages[1:], *weights, parts, piece.start, *where),
                        S=shape,
                        KEY_TYPE=heads.keys.kind,
                        VALUE_TYPE=heads.values.kind,
                        **tile.options,
                    ),
                    launch(
                        latent_prefill_kernel,
                        (count, ceil_div(len(piece), flash.queries)),
                        *(x, parts, out, piece.start, piece.stop, *where, base_two(heads.scale)),
                        S=shape,
                        **flash.options,
                    ),
                ]
    return launches
