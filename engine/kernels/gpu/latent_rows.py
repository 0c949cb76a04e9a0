"""What both forms of latent attention share: the step's projections, and the cached rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.operands import to_half
from engine.kernels.gpu.softmax import PAGE, load_rows, rotated_rows, store_rows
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

    @staticmethod
    def of(h: LatentHeads, latents_width: int) -> "Shape":
        return Shape(h.queries, h.plain, h.rotated, h.value, h.latent, h.interleaved, latents_width)


class Projected(NamedTuple):
    queries: torch.Tensor
    latents: torch.Tensor
    rotation: torch.Tensor
    norm: torch.Tensor
    eps: float


@triton.jit
def cached_rows(kv: tl.tensor, page: tl.tensor, index: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return kv + (page.to(tl.int64) * PAGE + index % PAGE.value) * (S.latent + S.rotated)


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
    place = cached_rows(kv, tl.load(pages + own // PAGE), own, S) + row
    start = x.latents + (token + 1 + row) * S.latents_width - (S.latent + S.rotated)
    latent = load_rows(start, None, S.latent).to(tl.float32)
    weights = load_rows(x.norm + row, None, S.latent)
    if S.rotated:
        key = turn(x, start + S.latent, token + row, S)
    latent *= tl.rsqrt(tl.sum(latent * latent, 1, keep_dims=True) / S.latent + x.eps)
    store_rows(place, to_half(latent * weights), row == 0, S.latent)
    if S.rotated:
        store_rows(place + S.latent, key, row == 0, S.rotated)
