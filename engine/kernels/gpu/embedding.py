"""Turns rows of a matrix, in their file's format, into floats."""

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.decoders import RowType
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.products import dequantise, staged
from engine.kernels.gpu.tiles import ceil_div

_ROWS, _UNITS = tl.constexpr(4), 32


@triton.jit(do_not_specialize=["tokens"])
def unpack_kernel(
    packed: tl.tensor,
    codebook: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    TYPE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, first = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS), tl.program_id(1) * COLUMNS
    addresses = packed.to(tl.int64) + tl.minimum(rows, tokens - 1).to(tl.int64) * TYPE.row_bytes
    table = staged(codebook.to(tl.int64), TYPE)
    values = dequantise(addresses, first, table, COLUMNS, TYPE, tl.float32)
    rows, columns = rows[:, None], first + tl.arange(0, COLUMNS)[None, :]
    inside = (rows < tokens) & (columns < TYPE.inputs)
    tl.store(out + rows * TYPE.inputs + columns, values * scale, inside)


def unpack(
    packed: torch.Tensor, kind: RowType, codebook: torch.Tensor, scale: float, out: torch.Tensor
) -> Launch:
    columns = _UNITS * kind.unit
    grid = ceil_div(len(out), _ROWS.value), ceil_div(kind.inputs, columns)
    arguments = packed, codebook, float(scale), out, len(out)
    return launch(unpack_kernel, grid, *arguments, TYPE=kind, COLUMNS=columns)
