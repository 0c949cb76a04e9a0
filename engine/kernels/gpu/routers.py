"""A router's product. In a small step, the next layer's router can run in the same launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from engine.kernels.gpu import dense
from engine.kernels.gpu.dense import Matrix, row_addresses
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.operands import Operand
from engine.kernels.gpu.products import product
from engine.kernels.gpu.routing import Gate
from engine.kernels.gpu.tiles import Tuning, ceil_div
from engine.kernels.ops import SMALL_STEP, Gating


@dataclass(frozen=True)
class Router:
    matrix: Matrix
    gating: Gating
    gate: Gate

    def is_like(self, other: "Router") -> bool:
        mine, theirs = ((r.matrix.kind, r.gate, r.gating.bias is None) for r in (self, other))
        return mine == theirs


@triton.jit(do_not_specialize=["tokens"])
def routers_kernel(
    x: Operand,
    first: tl.tensor,
    second: tl.tensor,
    codebook: tl.tensor,
    outs: tl.tuple,
    tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * TILE.rows + tl.arange(0, TILE.rows)
    token = tl.program_id(1) * TILE.tokens + tl.arange(0, TILE.tokens)
    matrix = tl.where(tl.program_id(2) == 0, first, second)
    addresses, x_rows = (
        row_addresses(matrix, rows, EXPERTS, TYPE),
        tl.where(token < tokens, token, -1),
    )
    y = product(x, x_rows, addresses, codebook.to(tl.int64), TYPE, TILE)
    at = (
        tl.where(tl.program_id(2) == 0, outs[0], outs[1]) + token[:, None] * EXPERTS + rows[None, :]
    )
    tl.store(at, y, (token < tokens)[:, None] & (rows < EXPERTS)[None, :])


def logits(
    tuning: Tuning, x: Operand, routers: Sequence[Router], outs: Sequence[torch.Tensor]
) -> Launch:
    """For one router, or in a small step for two that are alike."""
    (tokens, experts), matrix = outs[0].shape, routers[0].matrix
    if tokens > SMALL_STEP:
        return dense.linear(tuning, x, [matrix], outs[0], None, 1.0, False)
    tile = tuning.linear(tokens, matrix.kind, experts, stacked=False)
    return launch(
        routers_kernel,
        (ceil_div(experts, tile.rows), ceil_div(tokens, tile.tokens), len(routers)),
        *(x, matrix.data, routers[-1].matrix.data, matrix.codebook, (outs[0], outs[-1]), tokens),
        EXPERTS=experts,
        TYPE=matrix.kind,
        early=True,
        **tile.options,
    )
