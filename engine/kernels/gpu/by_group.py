"""A product in which each group of inputs has a matrix of its own."""

import triton
import triton.language as tl

from engine.kernels.gpu.dense import Matrix, row_addresses
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.operands import Operand, float_rows, store_operand
from engine.kernels.gpu.products import product
from engine.kernels.gpu.tiles import Tuning, ceil_div


@triton.jit(do_not_specialize=["tokens"])
def by_group_kernel(
    x: Operand,
    matrix: tl.tensor,
    codebook: tl.tensor,
    out: Operand,
    tokens: tl.tensor,
    GROUPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Both operands are read as having a row for each token and group."""
    token = tl.program_id(0) * TILE.tokens + tl.arange(0, TILE.tokens)
    first, group = tl.program_id(1) * TILE.rows, tl.program_id(2)
    own = group * OUTPUTS + first + tl.arange(0, TILE.rows)
    addresses, rows = row_addresses(matrix, own, GROUPS * OUTPUTS, TYPE), token * GROUPS + group
    if TILE.tensor_cores:  # a long step of many wide heads has over 2**31 inputs
        rows = rows.to(tl.int64)
    y = product(x, tl.where(token < tokens, rows, -1), addresses, codebook.to(tl.int64), TYPE, TILE)
    store_operand(out, y, rows, token < tokens, first, OUTPUTS, OUTPUTS)


def linear_by_group(
    tuning: Tuning, x: Operand, weights: Matrix, groups: int, out: Operand
) -> list[Launch]:
    """The product's launch, and then empty ones that only compile."""
    tokens, outputs = len(float_rows(x)), weights.outputs // groups

    def sized(size: int) -> Launch:
        # As for a gated pair, a program must round whole groups of its outputs.
        tile = tuning.gated(size, weights.kind)
        return launch(
            by_group_kernel,
            (
                ceil_div(tokens, tile.tokens) * (size == tokens),
                ceil_div(outputs, tile.rows),
                groups,
            ),
            *(x, weights.data, weights.codebook, out, tokens),
            GROUPS=groups,
            OUTPUTS=outputs,
            TYPE=weights.kind,
            early=not tile.tensor_cores,
            **tile.options,
        )

    return [sized(size) for size in (tokens, *tuning.sizes_to_compile(tokens))]
