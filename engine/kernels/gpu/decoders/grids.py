"""The IQ1, IQ2 and IQ3 formats, which look up several weights at once in a grid.

Their tables lie in shared memory, in the form that costs each decoder the fewest instructions:

| | A word of the grid | Before the grid |
|---|---|---|
| IQ1 | levels of weights 0 to 3 in its low nibbles, and of 4 to 7 in its high ones | |
| IQ2 | a nibble for each weight, which names a byte of `_SIZES` | the signs of 8 bits, then of 7 |
| IQ3 | a byte for each of four weights | the sign bytes of 7 bits |
"""

import numpy as np
import triton
import triton.language as tl

from engine.formats import Format, codebook
from engine.kernels.gpu.decoders.bits import NIBBLES, half
from engine.kernels.gpu.ptx import load_byte, load_short, load_words, pick_bytes, table_word

# The three sizes of an IQ2 weight, and their negatives, which bit 2 of a nibble picks.
_SIZES, _NEGATED = tl.constexpr(0x2B1908), tl.constexpr(0xD5E7F8)
# Byte offsets in the tables.
_SEVEN_SIGNS, _IQ2_GRID, _IQ3_GRID = tl.constexpr(1024), tl.constexpr(1536), tl.constexpr(512)


def has_grid(format: Format) -> bool:
    return format.name.startswith(("IQ1", "IQ2", "IQ3"))


def table(format: Format) -> np.ndarray:
    values, grid = np.split(codebook(format), [4])
    if format.name.startswith("IQ1"):
        return grid
    codes, sevens = grid.view(np.uint8).reshape(-1, 4), np.arange(128, dtype=np.uint8)
    # Seven stored signs imply an eighth that makes their number even.
    eights = sevens | np.unpackbits(sevens[:, None], axis=1).sum(1, np.uint8) << 7
    if format.name.startswith("IQ3"):
        return np.concatenate(
            [eights.astype(np.int32), values.view(np.int8)[codes].view(np.int32)[:, 0]]
        )
    signs = np.concatenate([np.arange(256, dtype=np.uint8), eights])[:, None]
    nibbles = np.vstack(
        [np.unpackbits(signs, axis=1, bitorder="little") << 2, np.hstack([codes & 15, codes >> 4])]
    )
    return np.ascontiguousarray(nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(np.int32)[:, 0]


@triton.jit
def _word(address: tl.tensor) -> tl.tensor:
    return load_short(address) | load_short(address + 2) << 16


@triton.jit
def _field(
    bits: tl.tensor, AT: tl.constexpr, COUNT: tl.constexpr, TO: tl.constexpr = 2
) -> tl.tensor:
    """COUNT bits, moved from bit AT to bit TO. At bit 2 an index is a word's offset."""
    return (bits >> (AT - TO) if AT >= TO else bits << (TO - AT)) & (((1 << COUNT) - 1) << TO)


@triton.jit
def _odd(bits: tl.tensor) -> tl.tensor:
    """Most of these formats store a scale s for 2s + 1."""
    return (bits & 15) * 2 + 1


@triton.jit
def _index(low: tl.tensor, high: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """The offset of the word whose index has this byte of `low`, and above it that of `high`."""
    return pick_bytes(low, high, 0xCC40 + 0x11 * BYTE) * 4


@triton.jit
def _spread(bits: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Four fields of COUNT bits, each in a byte of its own."""
    pairs = (bits & ((1 << 2 * COUNT) - 1)) | _field(bits, 2 * COUNT, 2 * COUNT, 16)
    return (pairs | pairs << (8 - COUNT)) & (0x01010101 * ((1 << COUNT) - 1))


@triton.jit
def iq1_s(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block, group = row + (unit >> 3) * 50, unit & 7
    low, high, words = _word(block + (2 + group * 4)), load_short(block + (34 + group * 2)), []
    tops = _spread(high, 3)
    for i in tl.static_range(4):
        entry = table_word(codebook + _index(low, tops, i))
        words += [entry & NIBBLES, entry >> 4 & NIBBLES]
    scale = half(load_short(block)) * _odd(high >> 12 & 7)
    return words, (scale,), (scale * tl.where(high < 0x8000, 0.875, 1.125),)


@triton.jit
def iq1_m(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    """Each eight weights shift up or down by an eighth, so levels count in eighths."""
    block, group = row + (unit >> 3) * 56, unit & 7
    low, high = (
        load_words(block + group * 4, 1)[0],
        _spread(load_short(block + (32 + group * 2)), 4),
    )
    tops, shifts, words = high & 0x07070707, ~high >> 2 & 0x02020202, []
    for i in tl.static_range(4):
        entry = table_word(codebook + _index(low, tops, i))
        shift = pick_bytes(shifts, shifts, 0x1111 * i)
        words += [(entry << 3 & 0x18181818) | shift, (entry >> 1 & 0x18181818) | shift]
    # Four times: the 3-bit scales of two groups, and four bits of the block's half.
    a, b = load_words(block + 48, 2)
    nibbles = pick_bytes(a, b, 0x7531) >> 4 & NIBBLES
    factor = half(pick_bytes(nibbles | nibbles >> 4, a, 0x20)) * 0.125
    bits = tl.where(group < 4, a, b) >> ((group & 2) * 8 + (group & 1) * 6)
    first, second = factor * _odd(bits & 7), factor * _odd(bits >> 3 & 7)
    return words, (first, second), (9 * first, 9 * second)


@triton.jit
def _iq2_words(codebook: tl.tensor, entry: tl.tensor, signs: tl.tensor) -> tl.tuple:
    """Eight weights, from two offsets."""
    codes = table_word(codebook + _IQ2_GRID + entry) | table_word(codebook + signs)
    return [pick_bytes(_SIZES, _NEGATED, codes), pick_bytes(_SIZES, _NEGATED, codes >> 16)]


@triton.jit
def iq2_xxs(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block, words = row + (unit >> 3) * 66, []
    indices, bits = _word(block + (2 + (unit & 7) * 8)), _word(block + (6 + (unit & 7) * 8))
    for i in tl.static_range(4):
        words += _iq2_words(codebook, _index(indices, 0, i), _SEVEN_SIGNS + _field(bits, 7 * i, 7))
    return words, (half(load_short(block)) * 0.125 * _odd(bits >> 28),), ()


@triton.jit
def iq2_xs(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block, group, words = row + (unit >> 3) * 74, unit & 7, []
    for i in tl.static_range(4):
        bits = load_short(block + (2 + group * 8) + 2 * i)
        words += _iq2_words(codebook, _field(bits, 0, 9), _SEVEN_SIGNS + (bits >> 9) * 4)
    factor, scales = half(load_short(block)) * 0.125, load_byte(block + (66 + group))
    return words, (factor * _odd(scales), factor * _odd(scales >> 4)), ()


@triton.jit
def iq2_s(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block, group = row + (unit >> 3) * 82, unit & 7
    low, signs = _word(block + (2 + group * 4)), _word(block + (34 + group * 4))
    tops, words = _spread(load_byte(block + (66 + group)), 2), []
    for i in tl.static_range(4):
        words += _iq2_words(codebook, _index(low, tops, i), _index(signs, 0, i))
    factor, scales = half(load_short(block)) * 0.125, load_byte(block + (74 + group))
    return words, (factor * _odd(scales), factor * _odd(scales >> 4)), ()


@triton.jit
def _iq3_word(
    codebook: tl.tensor, entry: tl.tensor, signs: tl.tensor, HIGH: tl.constexpr
) -> tl.tensor:
    """Four weights, negated as a nibble of `signs` says."""
    tops = (signs & 0xF0) * 0x01020408 if HIGH else (signs & 0x0F) * 0x10204080
    mask = pick_bytes(tops, 0, 0xBA98)
    # The product is minus one for each byte of the mask. No size is 0, so nothing carries.
    return (table_word(codebook + _IQ3_GRID + entry) ^ mask) - mask * 0x01010101


@triton.jit
def iq3_xxs(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block, group = row + (unit >> 3) * 98, unit & 7
    bits, words = _word(block + (66 + group * 4)), []
    for i in tl.static_range(4):
        low = load_short(block + (2 + group * 8) + 2 * i)
        signs = table_word(codebook + _field(bits, 7 * i, 7))
        for j in tl.static_range(2):
            words += [_iq3_word(codebook, _index(low, 0, j), signs, j)]
    return words, (half(load_short(block)) * 0.25 * _odd(bits >> 28),), ()


@triton.jit
def iq3_s(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block, group = row + (unit >> 3) * 110, unit & 7
    high, signs, words = load_byte(block + (66 + group)), _word(block + (74 + group * 4)), []
    for i in tl.static_range(2):
        low = _word(block + (2 + group * 8) + 4 * i)
        tops = (high >> 4 * i & 15) * 0x00204081 & 0x01010101
        for j in tl.static_range(4):
            words += [
                _iq3_word(codebook, _index(low, tops, j), signs >> (16 * i + j // 2 * 8), j % 2)
            ]
    scale = load_byte(block + (106 + (group >> 1))) >> (group & 1) * 4
    return words, (half(load_short(block)) * _odd(scale),), ()
