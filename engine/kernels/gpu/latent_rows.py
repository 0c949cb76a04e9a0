"""What both forms of latent attention share: the step's projections, and the cached rows.

A float16 page is [PAGE_TOKENS, latent + rotated]. A quantised one is a table of latents and then
one of rotated keys: see `kv_tables`.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.kv_tables import FLOAT16, encode, load_table, store_encoded, table_halves
from engine.kernels.gpu.operands import to_half
from engine.kernels.gpu.softmax import PAGE, load_rows, rotated_rows
from engine.kernels.ops import LatentHeads


@dataclass(frozen=True)
class Shape:
    heads: int
    plain: int
    rotated: int
    outputs: int  # of a head. Triton has its own meaning for `value`.
    latent: int
    interleaved: bool
    latents_width: int
    bits: int
    rotated_bits: int

    @staticmethod
    def of(h: LatentHeads, latents_width: int) -> "Shape":
        sizes = h.queries, h.plain, h.rotated, h.value, h.latent
        return Shape(*sizes, h.interleaved, latents_width, h.cache.keys, h.cache.rotated_bits)


class Projected(NamedTuple):
    queries: torch.Tensor
    latents: torch.Tensor
    rotation: torch.Tensor
    norm: torch.Tensor
    eps: float


@triton.jit
def cached_rows(
    kv: tl.tensor, page: tl.tensor, index: tl.tensor, onward: tl.tensor, S: tl.constexpr
) -> tl.tuple:
    """The table and the slots of the rows so many places after this index of a sequence.

    Float16 rows each count as the start of a table.
    """
    if S.bits == FLOAT16:
        rows = kv + (page.to(tl.int64) * PAGE + index % PAGE.value) * (S.latent + S.rotated)
        place = rows + onward * (S.latent + S.rotated), tl.zeros_like(onward)
    else:
        BOTH: tl.constexpr = table_halves(S.latent, S.bits) + table_halves(
            S.rotated, S.rotated_bits
        )
        place = kv + page.to(tl.int64) * BOTH, index % PAGE.value + onward
    return place


@triton.jit
def _turned_table(latents: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return latents + (S.latent if S.bits == FLOAT16 else table_halves(S.latent, S.bits))


@triton.jit
def load_latents(place: tl.tuple, wanted: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return load_table(place[0], place[1], wanted, S.latent, S.bits)


@triton.jit
def load_turned(place: tl.tuple, wanted: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return load_table(_turned_table(place[0], S), place[1], wanted, S.rotated, S.rotated_bits)


@triton.jit
def query_starts(x: Projected, token: tl.tensor, head: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return x.queries + (token.to(tl.int64) * S.heads + head) * (S.plain + S.rotated)


@triton.jit
def turn(x: Projected, starts: tl.tensor, token: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """The rotated parts of queries or keys."""
    angles = x.rotation + token * S.rotated
    return to_half(
        rotated_rows(starts, angles, None, 0.0, S.rotated, S.rotated // 2, S.interleaved)
    )


@triton.jit
def store_latents(
    x: Projected,
    kv: tl.tensor,
    index: tl.tensor,
    pages: tl.tensor,
    token: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Norm, rotate and cache one token's row."""
    own, row = tl.load(index + token), tl.arange(0, 1)
    place = cached_rows(kv, tl.load(pages + own // PAGE), own, row, S)
    start = x.latents + (token + 1 + row) * S.latents_width - (S.latent + S.rotated)
    latent = load_rows(start, None, S.latent).to(tl.float32)
    weights = load_rows(x.norm + row, None, S.latent)
    if S.rotated:
        key = turn(x, start + S.latent, token + row, S)
    latent *= tl.rsqrt(tl.sum(latent * latent, 1, keep_dims=True) / S.latent + x.eps)
    encoded = encode(latent * weights, S.latent, S.bits)
    store_encoded(place[0], place[1], encoded, row == 0, S.latent, S.bits)
    if S.rotated:
        turned = encode(key, S.rotated, S.rotated_bits)
        store_encoded(
            _turned_table(place[0], S), place[1], turned, row == 0, S.rotated, S.rotated_bits
        )
