"""The two matrix product loops, generic over formats. Dense layers and experts share them."""

import triton
import triton.language as tl

from engine.kernels.gpu.operands import GROUP, Operand, to_half
from engine.kernels.gpu.ptx import (
    await_inputs,
    dp4a,
    load_words,
    prefetch,
    scaled_bytes,
    share_table,
    signed_bytes,
)


@triton.jit
def product(
    x: Operand,
    x_rows: tl.tensor,
    weight_rows: tl.tensor,
    codebook: tl.tensor,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows]: the rows of `x` with these indices, times the weights at these addresses.

    A negative index pads the tile, and its results mean nothing.
    """
    if TILE.tensor_cores:
        return gemm(x.halves + x_rows * TYPE.inputs, x_rows >= 0, weight_rows, codebook, TYPE, TILE)
    else:  # noqa: RET505  (Triton also compiles what follows a return)
        x_rows = tl.maximum(x_rows, 0)[:, None, None]
        return gemv(x, x_rows, weight_rows[None, :, None], codebook, TYPE, TILE)


@triton.jit
def staged(codebook: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """The codebook as the format's decoder takes it."""
    if TYPE.shared_bytes > 0:
        codebook = share_table(codebook, TYPE.shared_bytes)
    return codebook


@triton.jit
def gemv(
    x: Operand,
    x_rows: tl.tensor,
    weight_rows: tl.tensor,
    codebook: tl.tensor,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Both sets of rows broadcast to [a, b, 1]. Threads share a row along the last axis.

    Warps lie along b first, so a thread holds several of a. It calls `await_inputs` for `x`.
    """
    UNITS: tl.constexpr = TYPE.inputs // TYPE.unit
    STEP: tl.constexpr = TILE.lanes * TILE.span
    if TILE.prefetch > 0:
        prefetch(weight_rows, TYPE.row_bytes, TILE.prefetch)
    codebook = staged(codebook, TYPE)
    x_units = (x_rows + await_inputs()) * UNITS
    lanes = tl.arange(0, TILE.lanes)[None, None, :]
    total = tl.zeros_like(x_rows + weight_rows + lanes).to(tl.float32)
    for first in tl.range(0, UNITS // TILE.span, TILE.lanes, loop_unroll_factor=TILE.unroll):
        place = first + lanes
        if UNITS % STEP != 0:
            place = tl.minimum(place, UNITS // TILE.span - 1)
        part = 0.0
        for i in tl.static_range(tl.constexpr(TILE.span)):
            unit = place * TILE.span + i
            part += _unit_dot(x, x_units + unit, weight_rows, unit, codebook, TYPE)
        if UNITS % STEP != 0:
            part = tl.where(first + lanes < UNITS // TILE.span, part, 0.0)
        total += part
    return tl.sum(total, 2)


@triton.jit
def _unit_dot(
    x: Operand,
    x_unit: tl.tensor,
    rows: tl.tensor,
    unit: tl.tensor,
    codebook: tl.tensor,
    TYPE: tl.constexpr,
) -> tl.tensor:
    # A decoder's tuples must not be passed on. Triton flattens them to tell a function's versions
    # apart, and so would take two scales for a scale and an offset.
    values, scales, offsets = TYPE.decode(rows, unit, codebook)
    total = 0.0
    if TYPE.quantised:
        quants = load_words(x.quants.to(tl.int64) + x_unit * GROUP, 8, "")
        WORDS: tl.constexpr = 8 // len(scales)
        for part in tl.static_range(len(scales)):
            dot, quant_sum = 0, 0
            for i in tl.static_range(part * WORDS, (part + 1) * WORDS):
                dot = dp4a(values[i], quants[i], dot)
                if len(offsets) > 0:
                    quant_sum = dp4a(tl.full((), 0x01010101, tl.int32), quants[i], quant_sum)
            total += scales[part] * dot
            if len(offsets) > 0:
                total -= offsets[part] * quant_sum
        total *= load_words(x.scales.to(tl.int64) + x_unit * 4, 1, "")[0].to(
            tl.float32, bitcast=True
        )
    else:
        floats = load_words(x.floats.to(tl.int64) + x_unit * 32, 8, "")
        for i in tl.static_range(8):
            total += values[i] * floats[i].to(tl.float32, bitcast=True)
        if len(scales) > 0:
            total *= scales[0]
    return total


@triton.jit
def gemm(
    starts: tl.tensor,
    real: tl.tensor,
    weight_rows: tl.tensor,
    codebook: tl.tensor,
    TYPE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[tokens, rows], from pointers to rows of activations. Those not `real` give zeros."""
    DEPTH: tl.constexpr = TILE.lanes * GROUP.value
    columns, codebook = tl.arange(0, DEPTH)[None, :], staged(codebook, TYPE)
    total = tl.full((TILE.tokens, weight_rows.shape[0]), 0, tl.float32)
    for first in range(0, TYPE.inputs, DEPTH):
        # Padding reads nothing: were it to read one row, every program would queue for those lines.
        wanted = real[:, None]
        if TYPE.inputs % DEPTH != 0:
            wanted &= first + columns < TYPE.inputs
        inputs = tl.load(starts[:, None] + first + columns, wanted, 0.0)
        if TILE.float32:
            weights = dequantise(weight_rows, first, codebook, DEPTH, TYPE, tl.float32)
            if TILE.portable:
                total = tl.dot(inputs.to(tl.float32), weights.T, total, input_precision="ieee")
            else:
                high = to_half(weights)
                total = tl.dot(inputs, to_half(weights - high).T, tl.dot(inputs, high.T, total))
        else:
            weights = dequantise(weight_rows, first, codebook, DEPTH, TYPE, tl.float16)
            # Weights stay on the right. On the left, Triton 3.6 overwrites them too early on sm_90.
            total = tl.dot(to_half(inputs), weights.T, total)
    return total


@triton.jit
def anchor(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    """Zeros whose thread layout Triton passes on to all that is computed from them.

    Without these, each join in `dequantise` goes through shared memory.
    """
    return tl.reshape(tl.arange(0, ROWS * COLUMNS), (ROWS, COLUMNS), can_reorder=True) >> 30


@triton.jit
def dequantise(
    rows: tl.tensor,
    first: tl.tensor,
    codebook: tl.tensor,
    COLUMNS: tl.constexpr,
    TYPE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """[rows, COLUMNS] weights from column `first`. Columns past the end are finite."""
    # Triton pipelines loads of its own. Large tiles of float32 would not fit in shared memory.
    if TYPE.name == "F16" or TYPE.name == "BF16" or (TYPE.name == "F32" and tl.float32 == DTYPE):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        stored: tl.constexpr = tl.float32 if TYPE.name == "F32" else tl.int16
        starts = tl.multiple_of(rows.to(tl.pointer_type(stored)), 16)
        weights = tl.load(starts[:, None] + columns, columns < TYPE.inputs, 0)
        if TYPE.name == "F16":
            weights = weights.to(tl.float16, bitcast=True)
        elif TYPE.name == "BF16":
            weights = (weights.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        return weights.to(DTYPE) if tl.float32 == DTYPE else to_half(weights)
    else:  # noqa: RET505
        return _decode(rows, first, codebook, COLUMNS, TYPE, DTYPE)


@triton.jit
def _decode(
    rows: tl.tensor,
    first: tl.tensor,
    codebook: tl.tensor,
    COLUMNS: tl.constexpr,
    TYPE: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    UNITS: tl.constexpr = COLUMNS // TYPE.unit
    unit = first // TYPE.unit + tl.arange(0, UNITS)[None, :] + anchor(rows.shape[0], UNITS)
    if tl.constexpr(TYPE.inputs) % COLUMNS != 0:
        unit = tl.minimum(unit, TYPE.inputs // TYPE.unit - 1)
    values, scales, offsets = TYPE.decode(rows[:, None], unit, codebook)
    if TYPE.quantised:
        words, values = values, []
        for i in tl.static_range(8):
            scale = scales[i * len(scales) // 8]
            shift = -offsets[i * len(scales) // 8] if len(offsets) > 0 else tl.zeros_like(scale)
            if tl.float16 == DTYPE:
                values += scaled_bytes(
                    words[i], scale.to(DTYPE), shift.to(DTYPE), len(offsets) == 0
                )
            else:
                values += [level * scale + shift for level in signed_bytes(words[i])]
    else:
        if len(scales) > 0:
            values = [value * scales[0] for value in values]
        if tl.float16 == DTYPE:
            values = [to_half(value) for value in values]
    return side_by_side(values)


@triton.jit
def side_by_side(values: tl.tuple) -> tl.tensor:
    """A power of two of [rows, units] arrays as one, with each unit's values adjacent."""
    SHAPE: tl.constexpr = values[0].shape[0], values[0].shape[1] * len(values)
    # A join adds a last axis, so joining halves again and again leaves the values in order.
    for _ in tl.static_range(5):
        if len(values) > 1:
            joined = []
            for i in tl.static_range(len(values) // 2):
                joined += [tl.join(values[i], values[i + len(values) // 2])]
            values = joined
    return tl.reshape(values[0], SHAPE)
