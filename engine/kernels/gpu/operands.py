"""Activations in the forms that matrix products read. Their producers write all forms at once."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

GROUP = tl.constexpr(32)
# Adding this leaves a small float's nearest even integer in the low bits.
ROUNDER = tl.constexpr(1.5 * 2**23)


class Operand(NamedTuple):
    """[rows, width] arrays on the host and pointers in a kernel, with None for a form left out."""

    floats: Any  # in small steps
    halves: Any  # in large steps
    quants: Any  # int8, in small steps
    scales: Any  # for each GROUP of quants


def float_rows(x: Operand) -> Any:
    """The floating-point form that a step of this size has."""
    return x.floats if x.halves is None else x.halves


@triton.jit
def to_half(values: tl.tensor) -> tl.tensor:
    if values.dtype != tl.float16:
        values = tl.clamp(values, -65504.0, 65504.0, propagate_nan=tl.PropagateNan.ALL)
    return values.to(tl.float16)


@triton.jit
def store_operand(
    out: Operand,
    values: tl.tensor,
    rows: tl.tensor,
    wanted: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Write `values` to the wanted ones of `rows`, in the columns from `first` up to `stop`."""
    columns = first + tl.arange(0, values.shape[1])[None, :]
    at, mask = rows[:, None] * WIDTH + columns, wanted[:, None] & (columns < stop)
    if out.floats is not None:
        tl.store(out.floats + at, values, mask)
    if out.halves is not None:
        tl.store(out.halves + at, to_half(values), mask)
    if out.quants is not None:
        groups = tl.reshape(values, (values.shape[0], values.shape[1] // GROUP, GROUP))
        # As integers, so that a NaN wins and reaches the result.
        peaks = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2)
        peaks = peaks.to(tl.float32, bitcast=True)
        scales = tl.div_rn(peaks, 127.0)
        inverses = tl.where(peaks > 1e-30, tl.div_rn(127.0, peaks), 0.0)[:, :, None]
        # A plain product would be fused with the next sum, and ties would then differ from a CPU's.
        steps = tl.fma(groups, tl.broadcast_to(inverses, groups.shape), tl.zeros_like(groups))
        quants = (steps + ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(out.quants + at, tl.reshape(quants, values.shape), mask)
        starts = first + GROUP * tl.arange(0, values.shape[1] // GROUP)[None, :]
        at_scales = rows[:, None] * (WIDTH // GROUP) + starts // GROUP
        tl.store(out.scales + at_scales, scales, wanted[:, None] & (starts < stop))
