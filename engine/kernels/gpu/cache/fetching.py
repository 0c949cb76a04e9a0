"""Kernels that read experts from pinned RAM into slots.

An expert arrives in parts. For each 32 of its inner rows it has three: first come all those of the
down matrix, and then the gate's and the up matrix's in turns. In EXL3, the first part of a
gate or an up also brings its input scales.
"""

import triton
import triton.language as tl

from engine.kernels.gpu.cache import orders
from engine.kernels.gpu.cache.ledger import (
    ERRAND_ADDRESS,
    ERRAND_PLACE,
    ERRAND_TICKET,
    ERRAND_WORDS,
    ERRANDS,
)
from engine.kernels.gpu.cache.orders import Desk, stop_clock
from engine.kernels.gpu.cache.requests import Header, begin_waiting, post
from engine.kernels.gpu.experts import SlotLayout, gated_rows
from engine.kernels.gpu.operands import Operand
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.rounds import Link
from engine.kernels.ops import ExpertVectors

# A program has this many times 16 bytes on their way.
_VECTORS = tl.constexpr(1024)


def part_count(layout: SlotLayout) -> int:
    return 3 * layout.inner // 32


@triton.jit
def copy_vectors(
    source: tl.tensor,
    target: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
) -> None:
    """One program's share of the 16-byte vectors from `start` to `stop` after two addresses."""
    source = tl.multiple_of(source.to(tl.pointer_type(tl.int32)), 16)
    target = tl.multiple_of(target.to(tl.pointer_type(tl.int32)), 16)
    for first in range(start + program * _VECTORS, stop, programs * _VECTORS):
        vector = first + tl.arange(0, _VECTORS)[:, None]
        at = 4 * vector + tl.arange(0, 4)[None, :]
        tl.store(
            target + at, tl.load(source + at, vector < stop, cache_modifier=".cg"), vector < stop
        )


@triton.jit
def _edge(parts: tl.tensor, VECTORS: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Where so many parts of a gate or an up end."""
    GROUPS: tl.constexpr = LAYOUT.inner // 32
    SCALES: tl.constexpr = LAYOUT.scale_bytes // 16
    PART: tl.constexpr = (VECTORS - SCALES + GROUPS - 1) // GROUPS
    edge = parts * PART
    if SCALES > 0:
        edge = tl.where(parts > 0, tl.minimum(SCALES + edge, VECTORS), 0)
    return edge


@triton.jit
def _copy_parts(
    pinned: tl.tensor,
    place: tl.tensor,
    target: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    LAYOUT: tl.constexpr,
    DOWN: tl.constexpr,
) -> None:
    """Of these parts, those of the down matrix, or else the others."""
    GROUPS: tl.constexpr = LAYOUT.inner // 32
    source, first, stop = (
        pinned.to(tl.int64) + place * LAYOUT.size,
        first.to(tl.int32),
        stop.to(tl.int32),
    )
    if DOWN:
        AT: tl.constexpr = LAYOUT.down_at // 16
        END: tl.constexpr = LAYOUT.size // 16
        PART: tl.constexpr = (END - AT + GROUPS - 1) // GROUPS
        end = tl.minimum(AT + stop * PART, END)
        copy_vectors(source, target, AT + first * PART, end, program, programs)
    else:
        UP_AT: tl.constexpr = LAYOUT.up_at // 16
        UP: tl.constexpr = LAYOUT.down_at // 16 - UP_AT
        first, stop = tl.maximum(first - GROUPS, 0), tl.maximum(stop - GROUPS, 0)
        start, end = _edge((first + 1) // 2, UP_AT, LAYOUT), _edge((stop + 1) // 2, UP_AT, LAYOUT)
        copy_vectors(source, target, start, end, program, programs)
        start, end = UP_AT + _edge(first // 2, UP, LAYOUT), UP_AT + _edge(stop // 2, UP, LAYOUT)
        # In the other order, so that programs get even shares of the two ends.
        copy_vectors(source, target, start, end, programs - 1 - program, programs)


@triton.jit
def _fetch(
    desk: Desk,
    pinned: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    LAYOUT: tl.constexpr,
    DOWN: tl.constexpr,
) -> tl.tensor:
    jobs = tl.load(desk.order + orders.JOBS).to(tl.int32)
    for number in range(jobs):
        job = desk.order + orders.FIRST_JOB + 4 * number
        place, target, first, stop = (
            tl.load(job),
            tl.load(job + 1),
            tl.load(job + 2),
            tl.load(job + 3),
        )
        _copy_parts(pinned, place, target, first, stop, program, programs, LAYOUT, DOWN)
    return jobs


@triton.jit(do_not_specialize=["layer", "tokens", "deferred", "collects", "allowance"])
def fetch_kernel(
    desk: Desk,
    pinned: tl.tensor,
    link: Link,
    x: tl.tensor,
    routed: tl.tensor,
    weights: tl.tensor,
    layer: tl.tensor,
    tokens: tl.tensor,
    deferred: tl.tensor,
    collects: tl.tensor,
    scale: tl.tensor,
    allowance: tl.tensor,
    LAYOUT: tl.constexpr,
    BOX: tl.constexpr,
    REQUEST: tl.constexpr,
) -> None:
    """The first program posts the round to the CPU. The others fetch gate and up matrices."""
    await_inputs()
    if tl.program_id(0) == 0:
        header = Header(layer, tokens, deferred, collects, scale)
        post(link, desk, x, routed, weights, header, allowance, BOX, REQUEST)
    else:
        _fetch(desk, pinned, tl.program_id(0) - 1, tl.num_programs(0) - 1, LAYOUT, False)


@triton.jit
def fetching_gated_kernel(
    desk: Desk,
    pinned: tl.tensor,
    link: Link,
    x: Operand,
    codebooks: tl.tuple,
    vectors: ExpertVectors,
    routed: tl.tensor,
    out: Operand,
    LAYOUT: tl.constexpr,
    BOX: tl.constexpr,
    FETCHERS: tl.constexpr,
    BEGINS_WAITING: tl.constexpr,
    TYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The first programs fetch down matrices, while the others each make a tile of gated values."""
    TILES: tl.constexpr = (LAYOUT.inner + TILE.rows - 1) // TILE.rows
    program = tl.program_id(0)
    if program < FETCHERS:
        jobs = _fetch(desk, pinned, program, FETCHERS, LAYOUT, True)
        if program == 0:
            if BEGINS_WAITING:  # else the spin does, which comes later
                begin_waiting(link, desk, BOX)
            if jobs > 0:
                stop_clock(desk, orders.LINK_TIME)
    elif LAYOUT.scale_bytes == 0:  # EXL3's products have kernels of their own
        pair, first = (program - FETCHERS) // TILES, (program - FETCHERS) % TILES * TILE.rows
        expert = tl.load(routed + pair)
        split, split_row = (
            tl.load(desk.order + orders.SPLIT_EXPERT),
            tl.load(desk.order + orders.SPLIT_ROW),
        )
        address = tl.load(desk.table + expert)
        if (address > 0) & ((expert != split) | (first < split_row)):
            pairs = pair + tl.arange(0, 1)
            gated_rows(
                x,
                expert,
                address,
                codebooks,
                vectors,
                pairs,
                pairs >= 0,
                first,
                out,
                LAYOUT,
                TYPES,
                TILE,
            )


@triton.jit
def errand_kernel(errands: tl.tensor, pinned: tl.tensor, LAYOUT: tl.constexpr) -> None:
    """Fetch one part after another, until the experts are whole or their layer's plan ends this."""
    GROUPS: tl.constexpr = LAYOUT.inner // 32
    for number in tl.static_range(ERRANDS):
        errand = errands + ERRAND_WORDS * number
        place, target = tl.load(errand + ERRAND_PLACE), tl.load(errand + ERRAND_ADDRESS)
        part = tl.atomic_add(errand + ERRAND_TICKET, 1, sem="relaxed")
        while part < 3 * GROUPS:
            _copy_parts(pinned, place, target, part, part + 1, 0, 1, LAYOUT, True)
            _copy_parts(pinned, place, target, part, part + 1, 0, 1, LAYOUT, False)
            part = tl.atomic_add(errand + ERRAND_TICKET, 1, sem="relaxed")
