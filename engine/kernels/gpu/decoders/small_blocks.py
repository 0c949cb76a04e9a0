"""Formats with evenly spaced levels, in blocks of 32."""

import triton
import triton.language as tl

from engine.kernels.gpu.decoders.bits import NIBBLES, half, spread_bits, unaligned_words
from engine.kernels.gpu.ptx import load_short


@triton.jit
def q8_0(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block = row + unit * 34
    return unaligned_words(block + 2, 8), (half(load_short(block)),), ()


@triton.jit
def _levels(address: tl.tensor) -> tl.tuple:
    packed = unaligned_words(address, 4)
    return [word & NIBBLES for word in packed] + [(word >> 4) & NIBBLES for word in packed]


@triton.jit
def q4_128(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block = row + (unit >> 2) * 66
    scale = half(load_short(block))
    return _levels(block + (2 + (unit & 3) * 16)), (scale,), (8 * scale,)


@triton.jit
def _nibbles(row: tl.tensor, unit: tl.tensor, BITS: tl.constexpr, OFFSET: tl.constexpr) -> tl.tuple:
    """A scale, then perhaps an offset, then perhaps 32 fifth bits, then 16 bytes of nibbles."""
    HEADER: tl.constexpr = 4 if OFFSET else 2
    block = row + unit * (HEADER + 4 * BITS)
    words, scale = _levels(block + (HEADER + 4 * BITS - 16)), half(load_short(block))
    if BITS == 5:
        low, words = words, []
        for i in tl.static_range(4):
            bits = spread_bits(load_short(block + (HEADER + i // 2 * 2)) >> (i % 2 * 8))
            words += [
                low[2 * i] | (bits << 1 & 0x10101010),
                low[2 * i + 1] | (bits >> 3 & 0x10101010),
            ]
    return words, (scale,), (-half(load_short(block + 2)) if OFFSET else (1 << (BITS - 1)) * scale,)


@triton.jit
def q4_0(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    return _nibbles(row, unit, 4, False)


@triton.jit
def q4_1(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    return _nibbles(row, unit, 4, True)


@triton.jit
def q5_0(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    return _nibbles(row, unit, 5, False)


@triton.jit
def q5_1(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    return _nibbles(row, unit, 5, True)
