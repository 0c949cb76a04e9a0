"""Random weights in any quant type, and the embeddings of the walk."""

from collections.abc import Callable, Iterator
from functools import cache

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Q

from benchmarks.generated.cases import Case

WALK = 16384
# (share of an embedding's variance, correlation with the previous id): topic, phrase.
# The rest is particular to the token.
LOCALITY = ((0.42, 0.997), (0.26, 0.80))
POOL_BYTES = 192 << 20
# Byte offset of each fp16 scale in a block, and the factor that centres the weights on zero.
SCALES = {
    Q.Q4_0: ((0, 1.0),),
    Q.Q5_0: ((0, 1.0),),
    Q.Q8_0: ((0, 1.0),),
    Q.Q6_K: ((208, 1.0),),
    Q.Q4_K: ((0, 1.0), (2, 7.5)),
    Q.Q5_K: ((0, 1.0), (2, 15.5)),
    Q.IQ1_S: ((0, 1.0),),
    Q.IQ2_XXS: ((0, 1.0),),
}
rng = np.random.default_rng(0)

Chunks = Callable[[], Iterator[np.ndarray]]
Tensor = tuple[str, tuple[int, ...], Q, Chunks]


@cache
def block_pool(qtype: Q, std: float) -> np.ndarray:
    """Random valid blocks whose weights have the given standard deviation."""
    if qtype == Q.BF16:
        weights = rng.standard_normal(POOL_BYTES // 16, np.float32) * np.float32(std)
        return (weights.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8).reshape(-1, 2)
    size = gguf.GGML_QUANT_SIZES[qtype][1]
    count = POOL_BYTES // size // 8 * 8
    blocks = rng.bit_generator.random_raw(count * size // 8).view(np.uint8).reshape(count, size)

    def set_scale(part: np.ndarray, scale: float) -> None:
        if qtype == Q.MXFP4:
            part[:, 0] = 128 + round(np.log2(scale))
            return
        # Random signs cancel the small mean that some formats have.
        signs = rng.choice(np.float32([-1, 1]), (len(part), 1))
        for offset, factor in SCALES[qtype]:
            part[:, offset : offset + 2] = (
                (signs * scale * factor).astype(np.float16).view(np.uint8)
            )

    set_scale(blocks[:4096], 1.0)
    set_scale(blocks, std / float(gguf.dequantize(blocks[:4096], qtype).std()))
    return blocks


def random_blocks(qtype: Q, weights: int, std: float) -> Iterator[np.ndarray]:
    pool = block_pool(qtype, std)
    left = weights // gguf.GGML_QUANT_SIZES[qtype][0]
    while left:
        take = min(left, len(pool) // 8)
        start = rng.integers(len(pool) - take)
        yield pool[start : start + take]
        left -= take


def matrix(name: str, shape: tuple[int, ...], qtype: Q, gain: float = 1.0) -> Tensor:
    std = gain / shape[-1] ** 0.5
    return name, shape, qtype, lambda: random_blocks(qtype, int(np.prod(shape)), std)


def floats(name: str, values: np.ndarray) -> Tensor:
    return name, values.shape, Q.F32, lambda: iter([values.astype(np.float32)])


def norm(name: str, size: int, gain: float = 1.0) -> Tensor:
    return floats(f"{name}.weight", gain * rng.uniform(0.9, 1.1, size))


def walk_embeddings(hidden: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the walk's embeddings and the part of each that is particular to its token."""
    own = rng.standard_normal((WALK, hidden), np.float32)
    total = own * (1 - sum(share for share, _ in LOCALITY)) ** 0.5
    for share, rho in LOCALITY:
        state = rng.standard_normal(hidden, np.float32)
        for row in total:
            state = rho * state + (1 - rho**2) ** 0.5 * rng.standard_normal(hidden, np.float32)
            row += share**0.5 * state
    return total, own


def vocabulary_table(name: str, case: Case, walk_rows: np.ndarray, other_std: float) -> Tensor:
    def chunks() -> Iterator[np.ndarray]:
        yield gguf.quantize(walk_rows, Q.Q8_0)
        yield from random_blocks(Q.Q8_0, (case.vocab - WALK) * case.hidden, other_std)

    return name, (case.vocab, case.hidden), Q.Q8_0, chunks
