"""EXL3's tiles as its files hold them: uint32 [inputs / 16, outputs / 16, 8 * bits]."""

from functools import cache, reduce

import numpy as np

from engine.formats import TRELLIS_BLOCK, TrellisFormat

# A state is multiplied by the first number and gains the second, modulo 2 ** 32.
MIXERS = {"": (89226354, 64248484), "mcg": (0xCBAC1FED, 0), "mul1": (0x83DCD12D, 0)}
# The first two codebooks then keep and flip these bits, and add up the word's two float16.
KEPT_BITS, FLIPPED_BITS = 0x8FFF8FFF, 0x3B603B60
# The last one gives (1024 + the sum of the word's bytes) * scale + bias. These are float16 bits.
MUL1_SCALE, MUL1_BIAS = 0x1EEE, 0xC931


def to_planes(tiles: np.ndarray) -> np.ndarray:
    """[bands, inputs / 16, bits, 64 units], as TrellisFormat describes."""
    steps, count, words = tiles.shape
    return tiles.reshape(steps, count // 8, 64, words // 8).transpose(1, 0, 3, 2)


def decode(
    tiles: np.ndarray, input_scales: np.ndarray, output_scales: np.ndarray, format: TrellisFormat
) -> np.ndarray:
    """float32 [outputs, inputs]. Too slow for large matrices, which the kernels decode."""
    ends = np.arange(1, 257) * format.bits
    last = (ends - 1) // 32
    pairs = tiles[..., last - 1].astype(np.uint64) << 32 | tiles[..., last]
    states = (pairs >> (-ends % 32).astype(np.uint64)).astype(np.uint16)
    # Axes: a tile's inputs and outputs; its unit; then a place's pair, row, half and parity.
    levels = _levels(format.codebook)[states].reshape(*tiles.shape[:2], 8, 4, 2, 2, 2)
    shape = -1, TRELLIS_BLOCK, len(input_scales) // TRELLIS_BLOCK, TRELLIS_BLOCK
    blocks = levels.transpose(1, 4, 2, 0, 5, 3, 6).reshape(shape).swapaxes(1, 2)
    hadamard = reduce(np.kron, [np.array([[1, 1], [1, -1]], np.float32)] * 7)
    weights = (hadamard @ blocks @ hadamard).swapaxes(1, 2).reshape(len(output_scales), -1)
    scaled: np.ndarray = weights / TRELLIS_BLOCK * input_scales * output_scales[:, None]
    return scaled


@cache
def _levels(codebook: str) -> np.ndarray:
    factor, addend = MIXERS[codebook]
    mixed = np.arange(1 << 16, dtype=np.uint32) * np.uint32(factor) + np.uint32(addend)
    if codebook == "mul1":
        scale, bias = np.array([MUL1_SCALE, MUL1_BIAS], np.uint16).view(np.float16).tolist()
        exact = (1024 + mixed.view(np.uint8).reshape(-1, 4).sum(1)) * scale + bias
    else:
        exact = (mixed & KEPT_BITS ^ FLIPPED_BITS).view(np.float16).reshape(-1, 2).sum(1, float)
    levels: np.ndarray = exact.astype(np.float16).astype(np.float32)
    return levels
