"""Ops that treat each row alone: copies and the RMS norm."""

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Alias, Launch, launch
from engine.kernels.gpu.operands import Operand, store_operand
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.tiles import ceil_div, power_of_two

_COPY_WORDS = tl.constexpr(1024)


def row_warps(width: int) -> int:
    """For a program that holds a whole row."""
    return min(max(power_of_two(width) // 256, 1), 16)


@triton.jit(do_not_specialize=["source", "out", "words"])
def copy_kernel(source: tl.tensor, out: tl.tensor, words: tl.tensor) -> None:
    at = tl.program_id(0) * _COPY_WORDS + tl.arange(0, _COPY_WORDS)
    tl.store(out + at, tl.load(source + at, at < words, volatile=True), at < words)


def copy(source: torch.Tensor | Alias, out: torch.Tensor | Alias, words: int) -> Launch:
    """To or from pinned RAM. As a kernel, it keeps a graph from switching to a copy engine."""
    ends = (end if isinstance(end, Alias) else end.view(torch.int32) for end in (source, out))
    return launch(copy_kernel, (ceil_div(words, _COPY_WORDS.value),), *ends, words)


@triton.jit(do_not_specialize=["words"])
def clear_kernel(out: tl.tensor, words: tl.tensor) -> None:
    at = tl.program_id(0) * _COPY_WORDS + tl.arange(0, _COPY_WORDS)
    tl.store(out + at, 0, at < words)


def clear(out: torch.Tensor) -> Launch:
    words = out.nbytes // 4
    return launch(clear_kernel, (ceil_div(words, _COPY_WORDS.value),), out.view(torch.int32), words)


@triton.jit(do_not_specialize=["rows"])
def take_rows_kernel(x: tl.tensor, rows: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr) -> None:
    row, columns = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    values = tl.load(x + tl.load(rows + row) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


def take_rows(x: torch.Tensor, rows: torch.Tensor, out: torch.Tensor) -> Launch:
    count, width = out.shape
    return launch(take_rows_kernel, (count,), x, rows, out, WIDTH=width, warps=row_warps(width))


@triton.jit
def inverse_rms(squares: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Routers depend on this, so it must round alike on every card."""
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(squares, 1.0 * WIDTH) + eps))


@triton.jit
def rms_norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: Operand,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
) -> None:
    row = tl.program_id(0) + tl.arange(0, 1)
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    weights = tl.load(weight + columns, columns < WIDTH, 0.0)
    await_inputs()
    values = tl.load(x + row[:, None] * STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
    inverse = inverse_rms(tl.sum(values * values, 1), eps, WIDTH)
    store_operand(out, values * inverse[:, None] * weights, row, row >= 0, 0, WIDTH, WIDTH)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float, out: Operand) -> Launch:
    (tokens, stride), width = x.shape, len(weight)
    return launch(
        rms_norm_kernel,
        (tokens,),
        *(x, weight, out, float(eps)),
        WIDTH=width,
        STRIDE=stride,
        warps=row_warps(width),
        fused=False,
        early=True,
    )
