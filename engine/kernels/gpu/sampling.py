"""Draws a token from each row of logits, as `ops.Draw` describes.

Every filter raises a floor. A first kernel finds the peak of each chunk of a row, so that the
second reads only the few chunks that reach the floor.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.tiles import ceil_div
from engine.kernels.ops import NOT_FINITE, Draw

# Tokens in a chunk, and chunks in a tile.
_CHUNK, _TILE = tl.constexpr(128), tl.constexpr(32)
_FIELDS, _NOT_FINITE = tl.constexpr(len(Draw._fields)), tl.constexpr(NOT_FINITE)
_COLDNESS, _DEPTH, _TOP_K, _TOP_P, _MIN_P, _FRACTION = map(tl.constexpr, range(len(Draw._fields)))
_INFINITY = tl.constexpr(float("inf"))


class _Chunks(NamedTuple):
    """Some chunks of an array of `size` values."""

    array: Any
    size: Any
    length: Any  # how many
    numbers: Any  # a pointer to them, rising; unused if `whole`
    whole: Any


@triton.jit
def _all_chunks(values: tl.tensor, SIZE: tl.constexpr) -> _Chunks:
    size, unused = tl.full((), SIZE, tl.int32), values.to(tl.pointer_type(tl.int32))
    return _Chunks(values, size, (size + _CHUNK - 1) // _CHUNK, unused, size > 0)


@triton.jit
def _tile(chunks: _Chunks, first: tl.tensor) -> tl.tuple:
    """Indices and values, with minus infinity where there is none."""
    number = first + tl.arange(0, _TILE)[:, None]
    listed = number < chunks.length
    number = tl.load(chunks.numbers + number, listed & ~chunks.whole, number)
    at = number * _CHUNK + tl.arange(0, _CHUNK)[None, :]
    return at, tl.load(chunks.array + at, listed & (at < chunks.size), -_INFINITY)


@triton.jit
def _weights(
    values: tl.tensor, floor: tl.tensor, best: tl.tensor, coldness: tl.tensor, least: tl.tensor
) -> tl.tensor:
    weights = tl.exp((values - best) * coldness)
    return tl.where((values >= floor) & (weights >= least), weights, 0.0)


@triton.jit
def _mass(
    chunks: _Chunks, floor: tl.tensor, best: tl.tensor, coldness: tl.tensor, least: tl.tensor
) -> tl.tensor:
    sums = tl.zeros((_TILE, _CHUNK), tl.float32)
    for first in range(0, chunks.length, _TILE):
        sums += _weights(_tile(chunks, first)[1], floor, best, coldness, least)
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    chunks: _Chunks, floor: tl.tensor, best: tl.tensor, coldness: tl.tensor, needed: tl.tensor
) -> tl.tensor:
    """That leaves a mass of `needed`. Both ends of the search move on to values that occur."""
    ceiling = best
    while floor < ceiling:
        middle = floor + (ceiling - floor) / 2
        middle = tl.where(middle > floor, middle, ceiling)
        sums = tl.zeros((_TILE, _CHUNK), tl.float32)
        above, below = sums + ceiling, sums + floor
        for first in range(0, chunks.length, _TILE):
            values = _tile(chunks, first)[1]
            sums += _weights(values, middle, best, coldness, 0.0)
            above = tl.where(values >= middle, tl.minimum(above, values), above)
            below = tl.where(values < middle, tl.maximum(below, values), below)
        if tl.sum(sums) >= needed:
            floor = tl.min(above)
        else:
            ceiling = tl.max(below)
    return floor


@triton.jit
def _reaching(every: _Chunks, heights: tl.tensor, floor: tl.tensor, numbers: tl.tensor) -> _Chunks:
    """The chunks whose peaks reach the floor. Their numbers are written to `numbers`."""
    reached = (heights >= floor).to(tl.int32)
    tl.debug_barrier()
    tl.store(numbers + tl.cumsum(reached, 0) - 1, tl.arange(0, heights.shape[0]), reached > 0)
    tl.debug_barrier()
    return _Chunks(every.array, every.size, tl.sum(reached), numbers, ~every.whole)


@triton.jit
def _pick(
    chunks: _Chunks, floor: tl.tensor, best: tl.tensor, coldness: tl.tensor, draw: tl.tensor
) -> tl.tensor:
    """The last token with any weight that starts at or before the point."""
    least = tl.load(draw + _MIN_P)
    left = tl.load(draw + _FRACTION) * _mass(chunks, floor, best, coldness, least)
    token = tl.full((), _NOT_FINITE, tl.int32)
    for first in range(0, chunks.length, _TILE):
        at, values = _tile(chunks, first)
        weights = _weights(values, floor, best, coldness, least)
        sums = tl.sum(weights, 1)
        starts = (tl.cumsum(sums, 0) - sums)[:, None] + (tl.cumsum(weights, 1) - weights)
        token = tl.maximum(token, tl.max(tl.where((weights > 0) & (starts <= left), at, -1)))
        left -= tl.sum(sums)
    return token


@triton.jit
def peaks_kernel(logits: tl.tensor, peaks: tl.tensor, SIZE: tl.constexpr) -> None:
    """A NaN counts as infinity."""
    CHUNKS: tl.constexpr = (SIZE + _CHUNK - 1) // _CHUNK
    first, row = tl.program_id(0) * _TILE, tl.program_id(1)
    await_inputs()
    values = _tile(_all_chunks(logits + row * SIZE, SIZE), first)[1]
    heights = tl.max(tl.where(values < _INFINITY, values, _INFINITY), 1)
    number = first + tl.arange(0, _TILE)
    tl.store(peaks + row * CHUNKS + number, heights, number < CHUNKS)


@triton.jit
def draw_kernel(
    logits: tl.tensor,
    peaks: tl.tensor,
    numbers: tl.tensor,
    draws: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (SIZE + _CHUNK - 1) // _CHUNK
    row, number = tl.program_id(0), tl.arange(0, triton.next_power_of_2(CHUNKS))
    logits, draw = logits + row * SIZE, draws + row * _FIELDS
    peaks, numbers = peaks + row * CHUNKS, numbers + row * CHUNKS
    await_inputs()
    coldness, heights = (
        tl.load(draw + _COLDNESS),
        tl.load(peaks + number, number < CHUNKS, -_INFINITY),
    )
    best = tl.max(heights)
    if tl.abs(best) == _INFINITY:
        token = tl.full((), _NOT_FINITE, tl.int32)
    elif coldness == _INFINITY:
        ids = tl.min(tl.where(heights == best, number, CHUNKS)) * _CHUNK + tl.arange(0, _CHUNK)
        token = tl.min(tl.where(tl.load(logits + ids, ids < SIZE, -_INFINITY) == best, ids, SIZE))
    else:
        floor = best - tl.load(draw + _DEPTH)
        top_k, top_p = tl.load(draw + _TOP_K), tl.load(draw + _TOP_P)
        # The peaks are some of the logits, so a floor that suits them is not too high for all.
        sample, every = _all_chunks(peaks, CHUNKS), _all_chunks(logits, SIZE)
        if top_k > 0:  # with no coldness, a mass is a count
            floor = _highest_floor(sample, floor, best, 0.0, top_k)
        high = _reaching(every, heights, floor, numbers)
        if top_k > 0:
            floor = _highest_floor(high, floor, best, 0.0, top_k)
        if top_p < 1:
            mass = top_p * _mass(high, floor, best, coldness, 0.0)
            if high.length > _TILE:
                floor = _highest_floor(sample, floor, best, coldness, mass)
                high = _reaching(every, heights, floor, numbers)
            floor = _highest_floor(high, floor, best, coldness, mass)
        token = _pick(high, floor, best, coldness, draw)
    tl.store(out + row, token)


def sample(
    workspace: Workspace, logits: torch.Tensor, draws: torch.Tensor, out: torch.Tensor
) -> list[Launch]:
    rows, size = logits.shape
    chunks = ceil_div(size, _CHUNK.value)
    peaks = workspace.small_buffer("gpu.peaks", rows, chunks)
    numbers = workspace.small_buffer("gpu.high_chunks", rows, chunks, "int32")
    grid = ceil_div(chunks, _TILE.value), rows
    return [
        launch(peaks_kernel, grid, logits, peaks, SIZE=size, warps=8, early=True),
        launch(
            draw_kernel,
            (rows,),
            *(logits, peaks, numbers, draws, out),
            SIZE=size,
            warps=8,
            early=True,
        ),
    ]
