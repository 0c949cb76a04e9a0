"""The two loops over a band's levels. A thread decodes whole units, so all shifts are constants."""

import triton
import triton.language as tl

from engine.formats import TRELLIS_BLOCK
from engine.kernels import trellis
from engine.kernels.gpu.decoders.bits import half
from engine.kernels.gpu.products import anchor, side_by_side
from engine.kernels.gpu.ptx import (
    byte_sum,
    fma_halves,
    funnel_shift,
    keep_and_flip,
    load_words,
    pick_halves,
    prefetch,
)

BLOCK = tl.constexpr(TRELLIS_BLOCK)
# A step of a band has this many columns, and a plane of this many bytes for each bit.
STEP, PLANE = tl.constexpr(16), tl.constexpr(256)
_KEPT, _FLIPPED = tl.constexpr(trellis.KEPT_BITS), tl.constexpr(trellis.FLIPPED_BITS)
# Words of two equal float16.
_ONES, _1024 = tl.constexpr(0x3C003C00), tl.constexpr(0x6400)
_SCALES = tl.constexpr(trellis.MUL1_SCALE * 0x10001)
_BIASES = tl.constexpr(trellis.MUL1_BIAS * 0x10001 - 2**32)


@triton.constexpr_function
def _mixer(codebook: str, which: int) -> int:
    """As an int32."""
    return (trellis.MIXERS[codebook][which] + 2**31) % 2**32 - 2**31


@triton.constexpr_function
def _column(place: int) -> int:
    return place // 8 * 2 + place // 2 % 2 * 8 + place % 2


@triton.jit
def _mixed(words: tl.tuple, PLACE: tl.constexpr, CODEBOOK: tl.constexpr) -> tl.tensor:
    """A state through the codebook's first step. `words` are the one before a unit, and its own."""
    END: tl.constexpr = (PLACE + 1) * (len(words) - 1)
    LAST: tl.constexpr = (END + 31) // 32
    SHIFT: tl.constexpr = 32 * LAST - END
    # States that are whole bytes apart share one shift.
    SHARED: tl.constexpr = SHIFT % 8 if SHIFT < 24 else SHIFT
    word = words[LAST]
    if SHARED > 0:
        word = funnel_shift(word, words[LAST - 1], tl.full((), SHARED, tl.int32))
    return (word >> (SHIFT - SHARED) & 0xFFFF) * _mixer(CODEBOOK, 0) + _mixer(CODEBOOK, 1)


@triton.jit
def _pair(words: tl.tuple, PLACE: tl.constexpr, CODEBOOK: tl.constexpr) -> tl.tensor:
    """The levels of that place and the next, which are adjacent columns, as two float16."""
    first, second = _mixed(words, PLACE, CODEBOOK), _mixed(words, PLACE + 1, CODEBOOK)
    if CODEBOOK == "mul1":
        sums = pick_halves(byte_sum(first, _1024), byte_sum(second, _1024), 0)
        pair = fma_halves(sums, tl.full((), _SCALES, tl.int32), tl.full((), _BIASES, tl.int32))
    else:
        first, second = (
            keep_and_flip(first, _KEPT, _FLIPPED),
            keep_and_flip(second, _KEPT, _FLIPPED),
        )
        lows, highs = pick_halves(first, second, 0), pick_halves(first, second, 1)
        pair = fma_halves(lows, tl.full((), _ONES, tl.int32), highs)
    return pair


@triton.jit
def _unit_dot(words: tl.tuple, x: tl.tuple, ROW: tl.constexpr, CODEBOOK: tl.constexpr) -> tl.tensor:
    """One of a unit's rows times eight words of float16. Only so short a sum is kept in float16."""
    total = tl.zeros_like(words[0])
    for pair in tl.static_range(8):
        inputs = x[_column(pair // 2 * 8 + pair % 2 * 2) // 2]
        if CODEBOOK == "mul1":
            levels = _pair(words, pair // 2 * 8 + ROW * 4 + pair % 2 * 2, CODEBOOK)
            total = fma_halves(levels, inputs, total)
        else:  # A level's two halves need not be added before they are multiplied.
            for i in tl.static_range(2):
                mixed = _mixed(words, pair // 2 * 8 + ROW * 4 + pair % 2 * 2 + i, CODEBOOK)
                halves = keep_and_flip(mixed, _KEPT, _FLIPPED)
                total = fma_halves(halves, pick_halves(inputs, inputs, i), total)
    return half(total) + half(total >> 16)


@triton.jit
def _four(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tensor:
    """With two more axes, which stay within a thread."""
    return tl.join(tl.join(a, c), tl.join(b, d))


@triton.jit
def gemv(
    x: tl.tensor,
    planes: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    BITS: tl.constexpr,
    CODEBOOK: tl.constexpr,
) -> tl.tensor:
    """[1, BLOCK], for the columns from `first` to `stop`. `x` and `planes` are addresses.

    128 threads take a block at a time. Each has four units of a step, which share its inputs.
    """
    STEPS: tl.constexpr = BLOCK // STEP
    zeros = anchor(STEPS, 16)
    step, quad = tl.arange(0, STEPS)[:, None] + zeros, tl.arange(0, 16)[None, :] + zeros
    upper = tl.zeros((STEPS, 16, 2, 2), tl.float32)
    lower = tl.zeros((STEPS, 16, 2, 2), tl.float32)
    for start in range(first // STEP, stop // STEP, STEPS):
        own = planes + (start + step) * (BITS * PLANE)
        before = load_words(own + ((BITS - 1) * PLANE + (quad ^ 1) * 16 + 12), 1)[0]
        words = []
        for i in tl.static_range(BITS):
            a, b, c, d = load_words(own + (i * PLANE + quad * 16), 4)
            words += [_four(a, b, c, d)]
        words = [_four(before, a, b, c)] + words  # noqa: RUF005  (Triton cannot unpack here)
        inputs = [_four(w, w, w, w) for w in load_words(x + (start + step) * (2 * STEP), 8, "")]
        upper += _unit_dot(words, inputs, 0, CODEBOOK)
        lower += _unit_dot(words, inputs, 1, CODEBOOK)
    sums = tl.reshape(tl.sum(tl.join(upper, lower), 0), (8, 8, 2))
    return tl.reshape(tl.permute(sums, (0, 2, 1)), (1, BLOCK))


@triton.jit
def gemm(
    starts: tl.tensor,
    real: tl.tensor,
    planes: tl.tensor,
    top: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    BITS: tl.constexpr,
    CODEBOOK: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows] from the band's row `top`. `starts` and `real` are as in `products.gemm`."""
    DEPTH: tl.constexpr = TILE.lanes * 32
    STEPS: tl.constexpr = DEPTH // STEP.value
    UNITS: tl.constexpr = TILE.rows // 2
    zeros = anchor(STEPS, UNITS)
    step, unit = (
        tl.arange(0, STEPS)[:, None] + zeros,
        top // 2 + tl.arange(0, UNITS)[None, :] + zeros,
    )
    total = tl.full((TILE.tokens, TILE.rows), 0, tl.float32)
    for start in range(first, stop, DEPTH):
        if TILE.prefetch > 0:  # With few tokens, nothing else hides the wait for VRAM.
            ahead = tl.minimum(start + DEPTH, stop - DEPTH) // STEP
            prefetch(planes + ahead * (BITS * PLANE), STEPS * BITS * PLANE, TILE.prefetch)
        inputs = tl.load(starts[:, None] + start + tl.arange(0, DEPTH)[None, :], real[:, None], 0.0)
        own = planes + (start // STEP + step) * (BITS * PLANE)
        words = load_words(own + ((BITS - 1) * PLANE + (unit & -8 | (unit - 1) & 7) * 4), 1)
        for i in tl.static_range(BITS):
            words += load_words(own + (i * PLANE + unit * 4), 1)
        values = []
        for i in tl.static_range(16):  # by row, and then by column
            pair = _pair(words, i % 4 * 8 + i // 8 * 4 + i // 4 % 2 * 2, CODEBOOK)
            values += [pair.to(tl.int16), (pair >> 16).to(tl.int16)]
        levels = side_by_side(values).to(tl.float16, bitcast=True)
        levels = tl.reshape(levels, (STEPS, UNITS // 8, 8, 2, STEP))
        levels = tl.reshape(tl.permute(levels, (1, 3, 2, 0, 4)), (TILE.rows, DEPTH, 1))
        # A sum of one term hides the joins, after which Triton would not use `ldmatrix`.
        levels = tl.sum(levels, 2)
        total = tl.dot(inputs, levels.T, total)
    return total
