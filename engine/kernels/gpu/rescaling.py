"""Ops that rescale activations in place: gates, and norms of parts of a row."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.operands import Operand, float_rows, store_operand
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.recurrent import sigmoid
from engine.kernels.gpu.rows import inverse_rms, row_warps
from engine.kernels.gpu.tiles import ceil_div

_COLUMNS = tl.constexpr(512)


@triton.jit
def sigmoid_gate_kernel(
    gates: tl.tensor, values: tl.tensor, out: Operand, WIDTH: tl.constexpr, SHARED: tl.constexpr
) -> None:
    await_inputs()
    row, first = tl.program_id(0) + tl.arange(0, 1), tl.program_id(1) * _COLUMNS
    columns = first + tl.arange(0, _COLUMNS)[None, :]
    at = row[:, None] * WIDTH + columns
    gate = tl.load(gates + row[:, None]) if SHARED else tl.load(gates + at, columns < WIDTH, 0.0)
    x = tl.load(values + at, columns < WIDTH, 0.0).to(tl.float32) * sigmoid(gate.to(tl.float32))
    tl.debug_barrier()  # `out` holds the values, and another thread may store what this one loads
    store_operand(out, x, row, row >= 0, first, WIDTH, WIDTH)


def sigmoid_gate(gates: torch.Tensor, x: Operand) -> Launch:
    values = float_rows(x)
    tokens, width = values.shape
    grid, shared = (tokens, ceil_div(width, _COLUMNS.value)), gates.shape[1] == 1
    return launch(
        sigmoid_gate_kernel, grid, gates, values, x, WIDTH=width, SHARED=shared, early=True
    )


@triton.jit
def norm_part_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    await_inputs()
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    at, inside = x + tl.program_id(0).to(tl.int64) * STRIDE + FIRST + columns, columns < WIDTH
    values = tl.load(at, inside, 0.0).to(tl.float32)
    values *= inverse_rms(tl.sum(values * values), eps, WIDTH)
    tl.store(at, values * tl.load(weight + columns, inside), inside)


def norm_parts(x: torch.Tensor, weights: Sequence[torch.Tensor], eps: float) -> list[Launch]:
    return [
        launch(
            norm_part_kernel,
            (len(x),),
            *(x, weight, float(eps)),
            FIRST=stop - len(weight),
            WIDTH=len(weight),
            STRIDE=x.shape[1],
            warps=row_warps(len(weight)),
            early=True,
        )
        for weight, stop in zip(weights, accumulate(map(len, weights)), strict=True)
    ]
