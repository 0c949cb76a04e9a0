"""Writing and reading a page's rows of one size, with any bits. `cache_mode` defines the rounding.

A float16 table is [PAGE_TOKENS, size]. A quantised one is a float16 scale for each slot, and then
int32 [bits, PAGE_TOKENS, units], a unit being 32 columns. Eight bits are int8. Fewer lie in planes
of 4, 2 and 1 bits, low bits first. A plane of n bits has n words of a unit, and its i-th four
columns in word i % n, as field i // n of each byte. An anchored table ends with a float16 share for
each slot, and the anchor in float16.

`table` points to float16, for all rows or for each. `slots` are the rows' places in their pages.
"""

import triton
import triton.language as tl

from engine.kernels import cache_mode
from engine.kernels.gpu import products
from engine.kernels.gpu.hadamard import hadamard
from engine.kernels.gpu.operands import to_half
from engine.kernels.gpu.ptx import scaled_bytes
from engine.kernels.gpu.softmax import PAGE, load_rows, store_rows

FLOAT16 = tl.constexpr(cache_mode.FLOAT16)
_THREADS = tl.constexpr(128)
_row_bytes = triton.constexpr_function(cache_mode.row_bytes)
_top_level = triton.constexpr_function(cache_mode.top_level)
_widest_step = triton.constexpr_function(cache_mode.widest_step)


@triton.constexpr_function
def table_halves(size: int, bits: int, anchored: bool = False) -> int:
    return int(PAGE.value * _row_bytes(size, bits, anchored) // 2)


@triton.jit
def spread(x: tl.tensor, SIZE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Between rows as they are, and as a table of so many bits has them. Either way."""
    if BITS < FLOAT16:
        x = hadamard(x.to(tl.float32), SIZE & -SIZE)
    return x


@triton.jit
def encode(
    x: tl.tensor, SIZE: tl.constexpr, BITS: tl.constexpr, anchors: tl.tensor = None
) -> tl.tuple:
    """Rows as `store_encoded` takes them. The first item is what `load_table` will give back.

    `anchors` has each row's, as its table keeps it.
    """
    if BITS == FLOAT16:
        encoded: tl.tuple = (to_half(x),)
    else:
        TOP: tl.constexpr = _top_level(BITS)
        WIDEST: tl.constexpr = _widest_step(BITS)
        x = spread(x, SIZE, BITS)
        if anchors is not None:
            wide = anchors.to(tl.float32)
            length = tl.sum(wide * wide, 1, keep_dims=True) + 1e-30
            shares = to_half(tl.sum(x * wide, 1, keep_dims=True) / length)
            x -= shares * wide
        square = tl.sum(x * x, 1, keep_dims=True)
        step = tl.max(tl.abs(x), 1, keep_dims=True) * (2 / (TOP + 1))
        if WIDEST > 0:
            step = tl.minimum(step, WIDEST * tl.sqrt(square / SIZE))
        levels = tl.clamp(x / (step + 1e-30) + (TOP + 1) / 2, 0.0, TOP * 1.0).to(tl.int32)
        centred = levels - TOP / 2
        product = tl.sum(x * centred, 1, keep_dims=True)
        scales = to_half(square / (product + 1e-30) * (1 << (BITS - 1)))
        rounded = (centred * (scales.to(tl.float32) / (1 << (BITS - 1)))).to(tl.float16)
        codes = levels - (127 if BITS == 8 else 0)
        if anchors is None:
            encoded = rounded, codes, scales
        else:
            encoded = rounded + shares * anchors, codes, scales, shares, anchors
    return encoded


@triton.jit
def _words(table: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """The table's start, for each row."""
    return (table + tl.zeros_like(slots)).to(tl.pointer_type(tl.int32))[:, None]


@triton.jit
def store_encoded(
    table: tl.tensor,
    slots: tl.tensor,
    encoded: tl.tuple,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
) -> None:
    if BITS == FLOAT16:
        store_rows(table + slots * SIZE, encoded[0], wanted, SIZE)
    else:
        UNITS: tl.constexpr = (SIZE + 31) // 32
        UNIT: tl.constexpr = min(SIZE, 32)
        tl.store((table + slots)[:, None], encoded[2], wanted[:, None])
        if len(encoded) > 3:
            shares = table + table_halves(SIZE, BITS)
            tl.store((shares + slots)[:, None], encoded[3], wanted[:, None])
            store_rows(shares + PAGE + slots, encoded[4], wanted & (slots == 0), SIZE)
        codes = tl.reshape(encoded[1], (slots.shape[0], encoded[1].shape[1] // UNIT, UNIT))
        unit = tl.arange(0, codes.shape[1])[None, :]
        words = _words(table, slots) + PAGE // 2 + slots[:, None] * UNITS + unit
        for power in tl.static_range(4):
            if BITS >> power & 1:
                mask = wanted[:, None] & (unit < UNITS)
                _store_plane(words, codes, mask, PAGE * UNITS, BITS, 1 << power)


@triton.jit
def _store_plane(
    words: tl.tensor,
    codes: tl.tensor,
    mask: tl.tensor,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    PLANE: tl.constexpr,
) -> None:
    LOW: tl.constexpr = BITS & -2 * PLANE
    column = tl.arange(0, codes.shape[2])[None, None, :]
    fields = (codes >> LOW & (1 << PLANE) - 1) << column % 4 * 8 + column // 4 // PLANE * PLANE
    for k in tl.static_range(PLANE):
        word = tl.sum(tl.where(column // 4 % PLANE == k, fields, 0), 2)
        tl.store(words + (LOW + k) * STRIDE, word, mask)


@triton.jit
def load_table(
    table: tl.tensor,
    slots: tl.tensor,
    wanted: tl.tensor,
    SIZE: tl.constexpr,
    BITS: tl.constexpr,
    ANCHORED: tl.constexpr = False,
) -> tl.tensor:
    """float16 rows, as `spread` left them, and finite past SIZE.

    Those not `wanted` are zeros, unless ANCHORED. Then all must be of one table, too.
    """
    if BITS == FLOAT16:
        rows = load_rows(table + slots * SIZE, wanted, SIZE)
    else:
        UNITS: tl.constexpr = (SIZE + 31) // 32
        WIDTH: tl.constexpr = triton.next_power_of_2(SIZE)
        # A thread decodes a whole unit, unless that leaves too few to go round.
        FOURS: tl.constexpr = 8 if WIDTH >= 32 and slots.shape[0] * WIDTH >= 32 * _THREADS else 1
        piece = tl.arange(0, WIDTH // 4 // FOURS)[None, :]
        start, slot = (
            _words(table, slots) + products.anchor(slots.shape[0], piece.shape[1]),
            slots[:, None],
        )
        mask = slot >= 0 if wanted is None else wanted[:, None]
        step = (_load_half(start, slot, mask).to(tl.float32) / (1 << (BITS - 1))).to(tl.float16)
        shift = (step * (0.0 if BITS == 8 else _top_level(BITS) / -2)).to(tl.float16)
        words = start + PAGE // 2 + slot * UNITS + tl.minimum(piece * FOURS // 8, UNITS - 1)
        values = []
        for i in tl.static_range(FOURS):
            codes = _load_four(words, i if FOURS == 8 else piece % 8, mask, PAGE * UNITS, BITS)
            values += scaled_bytes(codes, step, shift, BITS == 8)
        if ANCHORED:
            SHARES: tl.constexpr = table_halves(SIZE, BITS) // 2
            share = _load_half(start + SHARES, slot, mask)
            column = piece * 4 * FOURS
            pairs = table.to(tl.pointer_type(tl.int32)) + SHARES + PAGE // 2 + column // 2
            own, values = values, []
            for i in tl.static_range(4 * FOURS):
                values += [own[i] + share * _load_half(pairs, i, column + i // 16 * 16 < SIZE)]
        rows = products.side_by_side(values)
        # A sum of one term hides the joins, after which Triton would not use `ldmatrix`.
        rows = tl.sum(tl.reshape(rows, (slots.shape[0], WIDTH, 1)), 2)
    return rows


@triton.jit
def _load_half(words: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Triton pipelines no load of less than a word."""
    half = tl.load(words + index // 2, mask, 0) >> index % 2 * 16
    return half.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def load_anchors(
    tables: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    return load_rows(tables + table_halves(SIZE, BITS) + PAGE, wanted, SIZE)


@triton.jit
def _load_four(
    words: tl.tensor, four: tl.tensor, mask: tl.tensor, STRIDE: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """A byte for each of a unit's columns from 4 * four. The compiler merges repeated loads."""
    if BITS == 8:
        codes = tl.load(words + four * STRIDE, mask, 0)
    else:
        codes = tl.zeros(words.shape, tl.int32)
        for power in tl.static_range(3):
            if BITS >> power & 1:
                codes |= _load_plane(words, four, mask, STRIDE, BITS, 1 << power)
    return codes


@triton.jit
def _load_plane(
    words: tl.tensor,
    four: tl.tensor,
    mask: tl.tensor,
    STRIDE: tl.constexpr,
    BITS: tl.constexpr,
    PLANE: tl.constexpr,
) -> tl.tensor:
    LOW: tl.constexpr = BITS & -2 * PLANE
    fields = tl.load(words + (LOW + four % PLANE) * STRIDE, mask, 0) >> four // PLANE * PLANE
    return (fields & ((1 << PLANE) - 1) * 0x01010101) << LOW
