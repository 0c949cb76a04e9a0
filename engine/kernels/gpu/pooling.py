"""One cached key for each group of tokens. Pages are float16 [pages, keys, size].

A slot has a row of [values | gates | rotation] for each of the last tokens, oldest first.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.operands import to_half
from engine.kernels.gpu.recurrent import read_pass
from engine.kernels.gpu.softmax import BATCH, PAGE, batch_arguments, load_rows, store_rows
from engine.kernels.ops import Batch, Pooling


@dataclass(frozen=True)
class KeyShape:
    size: int
    group: int
    page_keys: int
    overlaps: bool
    first_turned: int
    pairs: int
    interleaved: bool
    first_angle: int
    angles: int  # in a row of Batch.rotation

    @staticmethod
    def of(p: Pooling, batch: Batch) -> "KeyShape":
        angles = p.rotary.start if p.rotary else 0, batch.rotation.shape[1]
        turning = p.turned.start, len(p.turned) // 2, p.interleaved
        return KeyShape(p.size, p.group, p.page_keys, p.overlaps, *turning, *angles)


@dataclass(frozen=True)
class RowShape:
    projected: int
    inputs: int  # of its columns, the values and the gates
    kept_rows: int


class Sources(NamedTuple):
    projected: torch.Tensor
    rotation: torch.Tensor
    states: torch.Tensor | None
    passes: torch.Tensor | None


class Weights(NamedTuple):
    norm: torch.Tensor
    norm_bias: torch.Tensor | None
    gate_bias: torch.Tensor | None
    eps: float


@triton.jit
def key_starts(
    keys: tl.tensor, pages: tl.tensor, number: tl.tensor, wanted: tl.tensor, K: tl.constexpr
) -> tl.tensor:
    """Where some of a sequence's keys lie."""
    last = (number + 1) * K.group - 1
    page = tl.load(pages + last // PAGE, wanted, 0).to(tl.int64)
    return keys + (page * K.page_keys + last % PAGE.value // K.group) * K.size


@triton.jit
def angles_of(rotation: tl.tensor, token: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return rotation + token * K.angles + K.first_angle


@triton.jit
def turned(x: tl.tensor, angles: tl.tensor, K: tl.constexpr, SIGN: tl.constexpr = 1) -> tl.tensor:
    """Rows of float32, all rotated by one token's angles, or else back."""
    if K.pairs > 0:
        column = tl.arange(0, x.shape[1])[None, :]
        own = column - K.first_turned
        turns = (own >= 0) & (own < 2 * K.pairs)
        if K.interleaved:
            pair, leads = own >> 1, (own & 1) == 0
            even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
            other = tl.reshape(tl.join(odd, even), x.shape)
        else:
            pair, leads = own % K.pairs, own < K.pairs
            partner = tl.where(turns, column + tl.where(leads, K.pairs, -K.pairs), column)
            other = tl.gather(x, tl.broadcast_to(partner, x.shape), 1)
        sine = SIGN * tl.load(angles + K.pairs + pair, turns, 0.0)
        x = x * tl.load(angles + pair, turns, 1.0) + other * tl.where(leads, -sine, sine)
    return x


@triton.jit
def normed(x: tl.tensor, norm: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Rows of float32 that are padded with zeros. `norm` may be None, for no weights."""
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
    if norm is not None:
        x *= _row(norm, SIZE)
    return x


@triton.jit
def _row(start: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return load_rows(start + tl.arange(0, 1), None, SIZE)


@triton.jit
def _token_row(
    x: Sources, sequence: tl.tensor, row: tl.tensor, K: tl.constexpr, R: tl.constexpr
) -> tl.tuple:
    """Where a token's inputs and its rotation start. Before its pass, that is in the state."""
    inputs, angles = x.projected + row.to(tl.int64) * R.projected, angles_of(x.rotation, row, K)
    if R.kept_rows > 0:
        first, _, source, _, _, _ = read_pass(x.passes, sequence)
        place = (source.to(tl.int64) + 1) * R.kept_rows + row - first
        kept = x.states + place * (R.inputs + 2 * K.pairs)
        inputs = tl.where(row < first, kept, inputs)
        angles = tl.where(row < first, kept + R.inputs, angles)
    return inputs, angles


@triton.jit
def pass_ending(
    passes: tl.tensor, index: tl.tensor, sequence: tl.tensor, spares: tl.tensor
) -> tl.tuple:
    """The row before which a pass leaves a state, the slot, and the sequence's length or else 0."""
    first, stop, _, target, cut, spare = read_pass(passes, sequence)
    stop, slot = tl.where(spares, cut, stop), tl.where(spares, spare, target)
    return stop, slot.to(tl.int64), tl.load(index + stop - 1, stop > first, -1) + 1


@triton.jit
def _pending(index: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """How many of the tokens before this index belong to keys that are still to come."""
    return tl.minimum(index, index % K.group + K.overlaps * K.group)


@triton.jit(do_not_specialize=BATCH)
def pool_kernel(
    x: Sources,
    w: Weights,
    keys: tl.tensor,
    index: tl.tensor,
    sequence: tl.tensor,
    table: tl.tensor,
    table_width: tl.tensor,
    K: tl.constexpr,
    R: tl.constexpr,
) -> None:
    """The key of the group that ends with one token, if any does."""
    token = tl.program_id(0)
    own, which = tl.load(index + token), tl.load(sequence + token)
    if (own + 1) % K.group == 0:
        VALUES: tl.constexpr = K.size * (1 + K.overlaps)
        key = tl.zeros((1, triton.next_power_of_2(K.size)), tl.float32)
        totals, peaks = key, key - float("inf")
        for back in range(_pending(own, K) + 1):
            column = tl.where(back < K.group, VALUES - K.size, 0)
            inputs = _token_row(x, which, token - back, K, R)[0] + column
            value = _row(inputs, K.size)
            if w.norm_bias is not None:
                real = tl.arange(0, key.shape[1])[None, :] < K.size
                value = tl.where(real, value - tl.sum(value) / K.size, 0.0)
                value = normed(value, w.norm, w.eps, K.size) + _row(w.norm_bias, K.size)
            gate = tl.zeros_like(key)
            if w.gate_bias is not None:
                bias = w.gate_bias + (K.group - 1 - back % K.group) * VALUES + column
                gate = _row(inputs + VALUES, K.size) + _row(bias, K.size)
            new_peaks = tl.maximum(peaks, gate)
            fade, share = tl.exp(peaks - new_peaks), tl.exp(gate - new_peaks)
            key, totals, peaks = key * fade + value * share, totals * fade + share, new_peaks
        key /= totals
        if w.norm_bias is None:
            key = normed(key, w.norm, w.eps, K.size)
        key = turned(key, _token_row(x, which, token - K.group + 1, K, R)[1], K)
        number = own // K.group + tl.arange(0, 1)
        place = key_starts(keys, table + which * table_width, number, number >= 0, K)
        store_rows(place, to_half(key), number >= 0, K.size)


@triton.jit(do_not_specialize=["index"])
def keep_kernel(x: Sources, index: tl.tensor, K: tl.constexpr, R: tl.constexpr) -> None:
    """One row of a pass's target, or else of its spare slot."""
    back, which = tl.program_id(0) + 1, tl.program_id(1)
    stop, slot, length = pass_ending(x.passes, index, which, tl.program_id(2) == 1)
    if back <= _pending(length, K):
        inputs, angles = _token_row(x, which, stop - back, K, R)
        row = (slot + 1) * R.kept_rows - back + tl.arange(0, 1)
        out = x.states + row * (R.inputs + 2 * K.pairs)
        store_rows(out, _row(inputs, R.inputs), row >= 0, R.inputs)
        if K.pairs > 0:
            store_rows(out + R.inputs, _row(angles, 2 * K.pairs), row >= 0, 2 * K.pairs)


def pool_keys(
    projected: torch.Tensor,
    pooling: Pooling,
    pages: torch.Tensor,
    states: torch.Tensor | None,
    batch: Batch,
) -> list[Launch]:
    halves, (tokens, width) = 1 + pooling.overlaps, projected.shape
    inputs = pooling.size * halves * (1 if pooling.gate_bias is None else 2)
    rows = RowShape(width, inputs, pooling.group * halves - 1)
    shapes: dict[str, Any] = {"K": KeyShape.of(pooling, batch), "R": rows}
    x = Sources(projected, batch.rotation, states, None if states is None else batch.passes)
    weights = Weights(pooling.norm, pooling.norm_bias, pooling.gate_bias, float(pooling.eps))
    pool = launch(pool_kernel, (tokens,), x, weights, pages, *batch_arguments(batch), **shapes)
    if states is None:
        return [pool]
    grid = rows.kept_rows, len(batch.passes), 2
    return [pool, launch(keep_kernel, grid, x, batch.index, **shapes)]
