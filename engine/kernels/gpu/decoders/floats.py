"""The float formats."""

import triton
import triton.language as tl

from engine.kernels.gpu.decoders.bits import half
from engine.kernels.gpu.ptx import load_words

_SIGNS, _SIZES = tl.constexpr(-0x7FFF8000), tl.constexpr(0x3F803F80)


@triton.jit
def f32(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    return [word.to(tl.float32, bitcast=True) for word in load_words(row + unit * 32, 8)], (), ()


@triton.jit
def f16(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    words, values = load_words(row + unit * 16, 4), []
    for i in tl.static_range(4):
        values += [half(words[i]), half(words[i] >> 16)]
    return values, (), ()


@triton.jit
def bf16(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    words, values = load_words(row + unit * 16, 4), []
    for i in tl.static_range(4):
        values += [words[i] << 16, words[i] & -0x10000]
    return [value.to(tl.float32, bitcast=True) for value in values], (), ()


@triton.jit
def f8_128(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    """An e4m3's bits, moved to their places in a float16, give a 256th of its value."""
    block, values = row + (unit >> 4) * 132, []
    for i in tl.static_range(2):
        word = load_words(block + (4 + 4 * i + (unit & 15) * 8), 1)[0]
        even, odd = (
            (word << 8 & _SIGNS) | (word << 7 & _SIZES),
            (word & _SIGNS) | (word >> 1 & _SIZES),
        )
        values += [half(even), half(odd), half(even >> 16), half(odd >> 16)]
    return values, (load_words(block, 1)[0].to(tl.float32, bitcast=True) * 256,), ()
