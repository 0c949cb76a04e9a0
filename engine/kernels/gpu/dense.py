"""Products with dense matrices: stacked linear layers and the gated pair."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.decoders import RowType
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.operands import Operand, float_rows, store_operand, to_half
from engine.kernels.gpu.products import product
from engine.kernels.gpu.tiles import Tuning, ceil_div
from engine.kernels.ops import SWIGLU, Activation


@dataclass(frozen=True)
class Matrix:
    data: torch.Tensor
    codebook: torch.Tensor
    kind: RowType
    outputs: int
    lead: int = 0  # as in StoredTensor


@dataclass(frozen=True)
class Part:
    """One matrix of a stack."""

    kind: int  # its index among the stack's row types
    outputs: int
    first_tile: int
    first_column: int


@triton.constexpr_function
def _item(constants: tuple[RowType, ...], index: int) -> RowType:
    """Plain indexing gives an object that Triton cannot pass on."""
    return constants[index]


@triton.jit
def row_addresses(
    matrix: tl.tensor, rows: tl.tensor, outputs: tl.tensor, TYPE: tl.constexpr
) -> tl.tensor:
    """Rows past the end repeat the last one, so that loads need no mask."""
    return matrix.to(tl.int64) + tl.minimum(rows, outputs - 1).to(tl.int64) * TYPE.row_bytes


@triton.jit
def _share(tokens: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """This program's tokens and tile of rows. Neighbours share weights, which the cache keeps."""
    token_tiles = 1 if TILE.tokens == 1 else tl.cdiv(tokens, TILE.tokens)
    first = tl.program_id(0) % token_tiles * TILE.tokens
    return first + tl.arange(0, TILE.tokens), tl.program_id(0) // token_tiles


@triton.jit(do_not_specialize=["tokens"])
def linear_kernel(
    x: Operand,
    matrices: tl.tuple,
    codebooks: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    ACCUMULATE: tl.constexpr,
    PARTS: tl.constexpr,
    TYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, tile = _share(tokens, TILE)
    data, kind, outputs, first_tile, first_column = matrices[0], 0, PARTS[0].outputs, 0, 0
    for i in tl.static_range(1, len(PARTS)):
        reached = tile >= PARTS[i].first_tile
        data = tl.where(reached, matrices[i], data)
        kind = tl.where(reached, PARTS[i].kind, kind)
        outputs = tl.where(reached, PARTS[i].outputs, outputs)
        first_tile = tl.where(reached, PARTS[i].first_tile, first_tile)
        first_column = tl.where(reached, PARTS[i].first_column, first_column)
    rows = (tile - first_tile) * TILE.rows + tl.arange(0, TILE.rows)
    x_rows = tl.where(token < tokens, token, -1)
    y = tl.full((TILE.tokens, TILE.rows), 0, tl.float32)
    for i in tl.static_range(len(TYPES)):
        if len(TYPES) == 1 or kind == i:
            addresses = row_addresses(data, rows, outputs, _item(TYPES, i))
            y = product(x, x_rows, addresses, codebooks[i].to(tl.int64), _item(TYPES, i), TILE)
    if bias is not None:
        y += tl.load(bias + first_column + rows, rows < outputs)[None, :]
    at = out + token[:, None].to(tl.int64) * width + (first_column + rows)[None, :]
    mask = (token < tokens)[:, None] & (rows < outputs)[None, :]
    y *= scale
    if not ACCUMULATE:
        tl.store(at, to_half(y) if out.dtype.element_ty == tl.float16 else y, mask)
    elif TILE.tensor_cores:
        tl.store(at, tl.load(at, mask) + y, mask)
    else:  # nothing else adds here, but an atomic spares waiting for the old value
        tl.atomic_add(at, y, mask, sem="relaxed")


@triton.jit
def gate_and_up(
    x: Operand,
    x_rows: tl.tensor,
    matrices: tl.tuple,
    codebooks: tl.tuple,
    first: tl.tensor,
    OUTPUTS: tl.constexpr,
    TYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The two products, for a tile of rows from `first`"""
    GATE: tl.constexpr = TYPES[0]
    UP: tl.constexpr = TYPES[1]
    if GATE == UP:  # one product reads the activations for both
        both = tl.arange(0, 2 * TILE.rows)
        matrix = tl.where(both % 2 == 0, matrices[0].to(tl.int64), matrices[1].to(tl.int64))
        addresses = row_addresses(matrix, first + both // 2, OUTPUTS, GATE)
        y = product(x, x_rows, addresses, codebooks[0].to(tl.int64), GATE, TILE)
        gate, up = tl.split(tl.reshape(y, (TILE.tokens, TILE.rows, 2)))
    else:
        rows = first + tl.arange(0, TILE.rows)
        gate_rows = row_addresses(matrices[0], rows, OUTPUTS, GATE)
        up_rows = row_addresses(matrices[1], rows, OUTPUTS, UP)
        gate = product(x, x_rows, gate_rows, codebooks[0].to(tl.int64), GATE, TILE)
        up = product(x, x_rows, up_rows, codebooks[1].to(tl.int64), UP, TILE)
    return gate, up


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION.clamps:
        LIMIT: tl.constexpr = ACTIVATION.limit
        gate = tl.minimum(gate, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    if ACTIVATION.shift != 0:
        up += ACTIVATION.shift
    opening = gate
    if ACTIVATION.cubic != 0:
        opening = gate * (gate * gate * ACTIVATION.cubic + ACTIVATION.gain)
    elif ACTIVATION.gain != 1:
        opening = gate * ACTIVATION.gain
    return gate / (1 + tl.exp(tl.minimum(-opening, 80.0))) * up


@triton.jit(do_not_specialize=["tokens"])
def gated_kernel(
    x: Operand,
    matrices: tl.tuple,
    codebooks: tl.tuple,
    out: Operand,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TYPES: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, tile = _share(tokens, TILE)
    first, x_rows = tile * TILE.rows, tl.where(token < tokens, token, -1)
    gate, up = gate_and_up(x, x_rows, matrices, codebooks, first, OUTPUTS, TYPES, TILE)
    store_operand(
        out, activate(gate, up, ACTIVATION), token, token < tokens, first, OUTPUTS, OUTPUTS
    )


def linear(
    tuning: Tuning,
    x: Operand,
    weights: Sequence[Matrix],
    out: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    accumulate: bool,
) -> list[Launch]:
    """The product's launch, and then empty ones that only compile."""
    tokens, width = out.shape
    codebooks = {matrix.kind: matrix.codebook for matrix in weights}
    kinds = tuple(codebooks)

    def sized(size: int) -> Launch:
        tile = tuning.linear(size, kinds[0], width, stacked=len(weights) > 1)
        parts, tiles, columns = [], 0, 0
        for matrix in weights:
            parts.append(Part(kinds.index(matrix.kind), matrix.outputs, tiles, columns))
            tiles += ceil_div(matrix.outputs, tile.rows)
            columns += matrix.outputs
        return launch(
            linear_kernel,
            (tiles * ceil_div(tokens, tile.tokens) * (size == tokens),),
            *(x, tuple(matrix.data for matrix in weights), tuple(codebooks.values())),
            *(bias, out, tokens, out.stride(0), float(scale)),
            ACCUMULATE=accumulate,
            PARTS=tuple(parts),
            TYPES=kinds,
            early=not tile.tensor_cores,
            **tile.options,
        )

    return [sized(size) for size in (tokens, *tuning.sizes_to_compile(tokens))]


def gated(
    tuning: Tuning,
    x: Operand,
    gate: Matrix,
    up: Matrix,
    out: Operand,
    activation: Activation = SWIGLU,
) -> list[Launch]:
    tokens = len(float_rows(x))

    def sized(size: int) -> Launch:
        tile = tuning.gated(size, gate.kind, gate.outputs)
        return launch(
            gated_kernel,
            (ceil_div(gate.outputs, tile.rows) * ceil_div(tokens, tile.tokens) * (size == tokens),),
            *(x, (gate.data, up.data), (gate.codebook, up.codebook), out, tokens),
            OUTPUTS=gate.outputs,
            ACTIVATION=activation,
            TYPES=(gate.kind, up.kind),
            early=not tile.tensor_cores,
            **tile.options,
        )

    return [sized(size) for size in (tokens, *tuning.sizes_to_compile(tokens))]
