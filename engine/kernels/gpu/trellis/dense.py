"""Linear layers and the gated pair."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

import torch
import triton
import triton.language as tl

from engine.formats import TRELLIS_BLOCK
from engine.kernels.gpu import dense
from engine.kernels.gpu.dense import Matrix
from engine.kernels.gpu.launch import Launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand, float_rows, to_half
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.tiles import Tile, Tuning, ceil_div
from engine.kernels.gpu.trellis.levels import BLOCK
from engine.kernels.gpu.trellis.product import GEMV, Part, Product, Work, locate, results, share
from engine.kernels.gpu.workspace import BRIEF_STEP
from engine.kernels.ops import SMALL_STEP, Activation

# From two tokens on, tensor cores cost less than a multiply-add for each token would.
_SMALL_GEMM = Tile(16, TRELLIS_BLOCK, lanes=2, warps=4, stages=2, prefetch=32, tensor_cores=True)
_BRIEF_GEMM = replace(_SMALL_GEMM, tokens=32)
_TRANSFORMED_ROWS = 16


@triton.jit(do_not_specialize=["tokens"])
def trellis_linear_kernel(
    work: Work,
    tokens: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    ACCUMULATE: tl.constexpr,
    S: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    await_inputs()
    band = tl.program_id(0)
    _, slot, rows, wanted = share(work, tokens, tl.program_id(1), S, ROWS)
    part, address = locate(work, slot, band, PARTS)
    shift, first, stop = 0, 0, 0
    for i in tl.static_range(len(PARTS)):
        own = PARTS[i].first_column - PARTS[i].first_band * BLOCK - PARTS[i].lead
        shift, first = (
            tl.where(part == i, own, shift),
            tl.where(part == i, PARTS[i].first_column, first),
        )
        stop = tl.where(part == i, PARTS[i].first_column + PARTS[i].outputs, stop)
    columns = band * BLOCK + shift + tl.arange(0, BLOCK)[None, :]
    inside = (columns >= first) & (columns < stop)
    y = results(sums, rows, wanted, band, address, S)
    if bias is not None:
        y += tl.load(bias + columns, inside)
    y *= scale
    at, mask = out + rows[:, None] * width + columns, wanted[:, None] & inside
    if ACCUMULATE:
        y += tl.load(at, mask)
        tl.debug_barrier()  # several threads may hold one element
    tl.store(at, to_half(y) if out.dtype.element_ty == tl.float16 else y, mask)


def linear(
    tuning: Tuning,
    workspace: Workspace,
    x: Operand,
    weights: Sequence[Matrix],
    out: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    accumulate: bool,
) -> list[Launch]:
    """As `dense.linear`, which gets the matrices in other formats."""
    launches, stop = [], 0
    for trellis, group in groupby(weights, lambda matrix: matrix.kind.trellis is not None):
        run, first = list(group), stop
        stop += sum(matrix.outputs for matrix in run)
        ends = out[:, first:stop], None if bias is None else bias[first:stop], scale, accumulate
        if trellis:
            launches += _linear(tuning, workspace, x, run, *ends)
        else:
            launches += dense.linear(tuning, x, run, *ends)
    return launches


def _linear(
    tuning: Tuning,
    workspace: Workspace,
    x: Operand,
    weights: Sequence[Matrix],
    out: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    accumulate: bool,
) -> list[Launch]:
    def finish(product: Product, work: Work, tiles: int, rows: int) -> Launch:
        arguments = work, len(out), product.sums, bias, out, out.stride(0), float(scale)
        grid = product.shape.bands, tiles
        return product.by_block(
            trellis_linear_kernel, grid, rows, *arguments, ACCUMULATE=accumulate
        )

    return _launches(tuning, workspace, x, weights, finish)


def gated(
    tuning: Tuning,
    workspace: Workspace,
    x: Operand,
    gate: Matrix,
    up: Matrix,
    out: Operand,
    activation: Activation,
) -> list[Launch]:
    if gate.lead or up.lead:
        raise ValueError("a gated pair must be cut between bands")

    def finish(product: Product, work: Work, tiles: int, rows: int) -> Launch:
        return product.activate(work, len(float_rows(x)), tiles, rows, out, activation)

    return _launches(tuning, workspace, x, (gate, up), finish)


def _launches(
    tuning: Tuning,
    workspace: Workspace,
    x: Operand,
    weights: Sequence[Matrix],
    finish: Callable[[Product, Work, int, int], Launch],
) -> list[Launch]:
    """The three, and then empty ones that only compile."""
    inputs, work = float_rows(x), Work(tuple(matrix.data for matrix in weights))
    tokens, parts = len(inputs), [Part.of(each.kind, each.outputs, each.lead) for each in weights]
    product = Product(workspace, parts, weights[0].kind.inputs, tokens)
    rows = 1 if tokens <= SMALL_STEP else _TRANSFORMED_ROWS

    def three(product: Product, tile: Tile, count: int) -> list[Launch]:
        return [
            product.turn(work, tokens, ceil_div(count, rows), rows, inputs),
            product.multiply(work, tokens, ceil_div(count, tile.tokens), tile),
            finish(product, work, ceil_div(count, rows), rows),
        ]

    if tokens <= SMALL_STEP:
        return three(product, GEMV if tokens == 1 else _SMALL_GEMM, tokens)
    if tokens > BRIEF_STEP:
        return three(product, tuning.dense_gemm, tokens)
    longer = copy.copy(product)
    longer.shape, longer.sums = replace(product.shape, splits=1), product.sums.view(torch.float16)
    return three(product, _BRIEF_GEMM, tokens) + three(longer, tuning.dense_gemm, 0)
