"""A router's product. In a small step, the next layer's router can run in the same launch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from engine.kernels.gpu import dense
from engine.kernels.gpu.dense import Matrix, row_addresses
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.operands import Operand, store_operand
from engine.kernels.gpu.products import product
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.routing import Gate
from engine.kernels.gpu.rows import inverse_rms, rms_norm_kernel, row_warps
from engine.kernels.gpu.tiles import Tuning, ceil_div
from engine.kernels.ops import SMALL_STEP, Gating

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.int16}


@dataclass(frozen=True)
class Router:
    matrix: Matrix
    gating: Gating
    gate: Gate
    bias: torch.Tensor | None = None  # of the logits

    def is_like(self, other: "Router") -> bool:
        mine, theirs = (
            (r.matrix.kind, r.gate, r.gating.bias is None, r.bias is None) for r in (self, other)
        )
        return mine == theirs


@triton.jit(do_not_specialize=["tokens"])
def routers_kernel(
    x: Operand,
    first: tl.tensor,
    second: tl.tensor,
    codebook: tl.tensor,
    biases: tl.tuple,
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
    if biases is not None:
        bias = tl.where(tl.program_id(2) == 0, biases[0], biases[1])
        y += tl.load(bias + rows, rows < EXPERTS)[None, :]
    at = (
        tl.where(tl.program_id(2) == 0, outs[0], outs[1]) + token[:, None] * EXPERTS + rows[None, :]
    )
    tl.store(at, y, (token < tokens)[:, None] & (rows < EXPERTS)[None, :])


@triton.jit
def normed_routers_kernel(
    x: tl.tensor,
    norm: tl.tensor,
    normed: Operand,
    eps: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    biases: tl.tuple,
    outs: tl.tuple,
    WIDTH: tl.constexpr,
) -> None:
    """For one token. The first program writes the norm's result, and the others a logit each."""
    expert, columns = tl.program_id(0) - 1, tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    matrix = tl.where(tl.program_id(1) == 0, first, second)
    row = tl.load(matrix + expert * WIDTH + columns, (columns < WIDTH) & (expert >= 0), 0)
    if row.dtype == tl.int16:  # bfloat16, which the interpreter lacks
        row = (row.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    weights = tl.load(norm + columns, columns < WIDTH, 0.0)
    await_inputs()
    values = tl.load(x + columns, columns < WIDTH, 0.0)
    squares, logit = tl.split(tl.sum(tl.join(values * values, values * weights * row), 1))
    inverse, only = inverse_rms(squares, eps, WIDTH), tl.arange(0, 1)
    if expert >= 0:
        logit *= inverse
        if biases is not None:
            logit += tl.load(tl.where(tl.program_id(1) == 0, biases[0], biases[1]) + expert)
        tl.store(tl.where(tl.program_id(1) == 0, outs[0], outs[1]) + expert + only, logit)
    elif tl.program_id(1) == 0:
        store_operand(normed, values * inverse[:, None] * weights, only, only == 0, 0, WIDTH, WIDTH)


def fuse_norms(segments: Sequence[list[Launch]]) -> None:
    """Move each norm of one token into the routers that follow it, which saves a kernel."""
    before: list[Launch] = []
    for segment in segments:
        launches, segment[:] = segment[:], []
        for each in launches:
            both = _normed(before[-1], each) if before and each.kernel is routers_kernel else None
            if both:
                before.pop()
            segment.append(both or each)
            before = segment


def _normed(norm: Launch, product: Launch) -> Launch | None:
    x, first, second, _, biases, outs, tokens = product.arguments
    dtype, width = _PLAIN.get(product.constants["TYPE"].name), product.constants["TYPE"].inputs
    if norm.kernel is not rms_norm_kernel or norm.arguments[2] is not x:
        return None
    # Only some ranks would fuse, and all must get the same bits.
    if tokens > 1 or dtype is None or product.constants["TILE"].portable:
        return None
    return launch(
        normed_routers_kernel,
        (1 + product.constants["EXPERTS"], product.grid[2]),
        *(*norm.arguments, first.view(dtype), second.view(dtype), biases, outs),
        WIDTH=width,
        warps=row_warps(width),
        early=True,
    )


def logits(
    tuning: Tuning, x: Operand, routers: Sequence[Router], outs: Sequence[torch.Tensor]
) -> Launch:
    """For one router, or in a small step for two that are alike."""
    (tokens, experts), matrix = outs[0].shape, routers[0].matrix
    if tokens > SMALL_STEP:
        return dense.linear(tuning, x, [matrix], outs[0], routers[0].bias, 1.0, False)[0]
    tile = tuning.linear(tokens, matrix.kind, experts, stacked=False)
    biases = None if routers[0].bias is None else (routers[0].bias, routers[-1].bias)
    return launch(
        routers_kernel,
        (ceil_div(experts, tile.rows), ceil_div(tokens, tile.tokens), len(routers)),
        *(x, matrix.data, routers[-1].matrix.data, matrix.codebook, biases),
        *((outs[0], outs[-1]), tokens),
        EXPERTS=experts,
        TYPE=matrix.kind,
        early=True,
        **tile.options,
    )
