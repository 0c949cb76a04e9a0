"""Ops that rescale activations in place: gates, norms and the soft cap."""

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
            fused=False,  # as Gemma's ranks must get the same bits
            early=True,
        )
        for weight, stop in zip(weights, accumulate(map(len, weights)), strict=True)
    ]


@triton.jit
def add_normed_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    weights = tl.load(weight + columns, inside, 0.0)
    await_inputs()
    values, before = tl.load(x + at, inside, 0.0), tl.load(out + at, inside, 0.0)
    values *= inverse_rms(tl.sum(values * values), eps, WIDTH)
    tl.store(out + at, scale * (before + values * weights), inside)


def add_normed(
    x: torch.Tensor, weight: torch.Tensor, eps: float, scale: float, out: torch.Tensor
) -> Launch:
    """Not fused, since every rank must get the same bits."""
    tokens, width = x.shape
    return launch(
        add_normed_kernel,
        (tokens,),
        *(x, weight, float(eps), float(scale), out),
        WIDTH=width,
        warps=row_warps(width),
        fused=False,
        early=True,
    )


@triton.jit(do_not_specialize=["count"])
def soft_cap_kernel(x: tl.tensor, cap: tl.tensor, count: tl.tensor) -> None:
    at = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    await_inputs()
    values = tl.load(x + at, at < count, 0.0)
    # A comparison, unlike a minimum, lets a NaN through.
    twice = 2 * values / cap
    power = tl.exp(tl.where(twice > 80.0, 80.0, twice))
    tl.store(x + at, (power - 1) / (power + 1) * cap, at < count)


def soft_cap(x: torch.Tensor, cap: float) -> Launch:
    grid = (ceil_div(x.numel(), _COLUMNS.value),)
    return launch(soft_cap_kernel, grid, x, float(cap), x.numel(), early=True)
