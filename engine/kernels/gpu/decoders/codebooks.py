"""Formats whose 4-bit codes stand for the sixteen values in `engine.formats.codebook`."""

import triton
import triton.language as tl

from engine.kernels.gpu.decoders.bits import half, unaligned_words
from engine.kernels.gpu.ptx import load_byte, load_short, load_words, pick_bytes


@triton.jit
def _values(codebook: tl.tensor, codes: tl.tensor) -> tl.tuple:
    """A word for the values of the low nibbles, and one for those of the high nibbles."""
    a, b, c, d = load_words(codebook, 4)
    among_eight, which = codes & 0x77777777, (codes >> 1 & 0x44444444) | 0x32103210
    halves = []
    for shift in tl.static_range(0, 32, 16):
        low, high = pick_bytes(a, b, among_eight >> shift), pick_bytes(c, d, among_eight >> shift)
        halves += [pick_bytes(low, high, which >> shift)]
    return [pick_bytes(halves[0], halves[1], 0x6420), pick_bytes(halves[0], halves[1], 0x7531)]


@triton.jit
def _nibbles(codebook: tl.tensor, address: tl.tensor) -> tl.tuple:
    """From sixteen bytes: the values of the low nibbles, then those of the high ones."""
    packed, low, high = unaligned_words(address, 4), [], []
    for i in tl.static_range(4):
        first, second = _values(codebook, packed[i])
        low += [first]
        high += [second]
    return low + high


@triton.jit
def iq4_nl(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block = row + unit * 18
    return _nibbles(codebook, block + 2), (half(load_short(block)),), ()


@triton.jit
def iq4_xs(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block, group = row + (unit >> 3) * 136, unit & 7
    first, low = load_words(block, 2)
    scale = ((low >> group * 4 & 15) | (first >> (12 + group * 2) & 48)) - 32
    return _nibbles(codebook, block + (8 + group * 16)), (half(first) * scale,), ()


@triton.jit
def mxfp4(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    """The codebook holds the 4-bit floats doubled, so this and NVFP4 halve their scales."""
    block = row + unit * 17
    scale = (tl.maximum(load_byte(block) - 1, 0) << 23).to(tl.float32, bitcast=True)
    return _nibbles(codebook, block + 1), (scale,), ()


@triton.jit
def _e4m3_halved(bits: tl.tensor) -> tl.tensor:
    """All ones stands for zero."""
    return tl.where(bits == 127, 0.0, half(bits << 7) * 128)


@triton.jit
def nvfp4(row: tl.tensor, unit: tl.tensor, codebook: tl.tensor) -> tl.tuple:
    block, group = row + (unit >> 1) * 36, unit & 1
    w, bits = _nibbles(codebook, block + (4 + group * 16)), load_short(block + group * 2)
    scales = _e4m3_halved(bits & 127), _e4m3_halved(bits >> 8 & 127)
    return [w[0], w[1], w[4], w[5], w[2], w[3], w[6], w[7]], scales, ()
