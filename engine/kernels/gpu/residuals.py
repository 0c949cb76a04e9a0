"""Reading a layer's input from the residual's streams, and spreading its result over them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from engine.kernels.gpu import ngrams
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand, float_rows, store_operand
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.recurrent import sigmoid
from engine.kernels.gpu.rows import inverse_rms, row_warps
from engine.kernels.gpu.tiles import ceil_div
from engine.kernels.ops import Batch
from engine.kernels.residual_ops import HyperMix, LayerStart, NgramWeights, ResidualOps
from engine.weights import StoredTensor

_COLUMNS = tl.constexpr(512)


@triton.jit
def _piece(COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's row, its first column, and its columns."""
    first = tl.program_id(1) * COLUMNS
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    return row, first, first + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def norm_runs_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: Operand,
    eps: tl.tensor,
    RUN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    await_inputs()
    row, first = tl.program_id(0).to(tl.int64) + tl.arange(0, 1), tl.program_id(1) * RUN
    across = tl.arange(0, triton.next_power_of_2(RUN))[None, :]
    values = tl.load(x + row[:, None] * WIDTH + first + across, across < RUN, 0.0)
    values *= inverse_rms(tl.sum(values * values, 1), eps, RUN)[:, None]
    if weight is not None:
        values *= tl.load(weight + first + across, across < RUN, 0.0)
    store_operand(out, values, row, row >= 0, first, first + RUN, WIDTH)


@triton.jit
def take_columns_kernel(
    x: tl.tensor,
    out: Operand,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    SILU_SCALE: tl.constexpr,
) -> None:
    await_inputs()
    row, first, columns = _piece(_COLUMNS)
    at = x + row[:, None] * STRIDE + FIRST + columns
    values = tl.load(at, columns < WIDTH, 0.0).to(tl.float32)
    if SILU_SCALE != 0:
        values *= SILU_SCALE * sigmoid(values * SILU_SCALE)
    store_operand(out, values, row, row >= 0, first, WIDTH, WIDTH)


@triton.jit
def _begin_layer(
    values: tl.tensor,
    out: Operand,
    result: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    HIDDEN: tl.constexpr,
    ECHO: tl.constexpr,
) -> None:
    columns = first + tl.arange(0, values.shape[1])[None, :]
    store_operand(out, values, row, row >= 0, first, HIDDEN, HIDDEN)
    tl.store(result + row[:, None] * HIDDEN + columns, values if ECHO else 0.0, columns < HIDDEN)


@triton.jit
def blend_kernel(
    normed: tl.tensor,
    gates: tl.tensor,
    logits: tl.tensor,
    out: Operand,
    result: tl.tensor,
    shares: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    LOGITS: tl.constexpr,
    ECHO: tl.constexpr,
) -> None:
    await_inputs()
    row, first, columns = _piece(_COLUMNS)
    total = tl.zeros(columns.shape, tl.float32)
    for stream in tl.static_range(STREAMS):
        at = (row[:, None] * STREAMS + stream) * HIDDEN + columns
        gate = sigmoid(tl.load(gates + at, columns < HIDDEN, 0.0).to(tl.float32))
        total += gate * tl.load(normed + at, columns < HIDDEN, 0.0).to(tl.float32)
    _begin_layer(total / STREAMS, out, result, row, first, HIDDEN, ECHO)
    if shares is not None:
        each = tl.arange(0, STREAMS)
        logit = tl.load(logits + (row + 1) * LOGITS - STREAMS + each).to(tl.float32)
        share = 2 * sigmoid(logit / STREAMS)
        tl.store(shares + row * STREAMS + each, share, first == 0)


@triton.jit
def _store_shares(
    logits: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    shares: tl.tensor,
    eps: tl.tensor,
    STREAMS: tl.constexpr,
    ROUNDS: tl.constexpr,
) -> None:
    """`logits` and `bias` begin after the reads."""
    each = tl.arange(0, STREAMS)
    writes = tl.load(logits + each) * tl.load(scales + 1) + tl.load(bias + each)
    tl.store(shares + each, 2 * sigmoid(writes))
    at = STREAMS + each[:, None] * STREAMS + each[None, :]
    moves = tl.load(logits + at) * tl.load(scales + 2) + tl.load(bias + at)
    moves = tl.exp(moves - tl.max(moves, 1)[:, None])
    moves = moves / tl.sum(moves, 1)[:, None] + eps
    moves /= tl.sum(moves, 0)[None, :] + eps
    for _ in range(ROUNDS - 1):
        moves /= tl.sum(moves, 1)[:, None] + eps
        moves /= tl.sum(moves, 0)[None, :] + eps
    tl.store(shares + at, moves)


@triton.jit
def collapse_kernel(
    streams: tl.tensor,
    logits: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    norm: tl.tensor,
    out: Operand,
    result: tl.tensor,
    shares: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    LOGITS: tl.constexpr,
    ROUNDS: tl.constexpr,
    ECHO: tl.constexpr,
) -> None:
    """A token's first program makes the input, while its second finds the shares."""
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        columns = tl.arange(0, triton.next_power_of_2(HIDDEN))[None, :]
        total = tl.zeros(columns.shape, tl.float32)
        for stream in tl.static_range(STREAMS):
            at = streams + (token * STREAMS + stream) * HIDDEN + columns
            values = tl.load(at, columns < HIDDEN, 0.0)
            if logits is None:
                total += values / STREAMS
            else:
                read = tl.load(logits + token * LOGITS + stream) * tl.load(scales)
                total += values * (sigmoid(read + tl.load(bias + stream)) + eps)
        total *= inverse_rms(tl.sum(total * total, 1), norm_eps, HIDDEN)[:, None]
        total *= tl.load(norm + columns, columns < HIDDEN, 0.0)
        _begin_layer(total, out, result, token + tl.arange(0, 1), 0, HIDDEN, ECHO)
    elif shares is not None:
        own, kept = logits + token * LOGITS + STREAMS, shares + token * (LOGITS - STREAMS)
        _store_shares(own, scales, bias + STREAMS, kept, eps, STREAMS, ROUNDS)


@triton.jit
def spread_kernel(
    result: tl.tensor,
    shares: tl.tensor,
    streams: tl.tensor,
    STREAMS: tl.constexpr,
    HIDDEN: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    await_inputs()
    row, _, columns = _piece(_COLUMNS)
    to, inside = tl.arange(0, STREAMS)[:, None], columns < HIDDEN
    own, first = shares + row[:, None] * SHARES, streams + row[:, None] * STREAMS * HIDDEN + columns
    total = tl.load(own + to) * tl.load(result + row[:, None] * HIDDEN + columns, inside, 0.0)
    if SHARES == STREAMS:
        total += tl.load(first + to * HIDDEN, inside, 0.0)
    else:
        for source in tl.static_range(STREAMS):
            moved = tl.load(own + (1 + source) * STREAMS + to)
            total += moved * tl.load(first + source * HIDDEN, inside, 0.0)
    tl.debug_barrier()  # another thread may store what this one loads
    tl.store(first + to * HIDDEN, total, inside)


class GpuResiduals:
    """`add` takes launches into the step that is being traced."""

    def __init__(
        self, workspace: Workspace, host: ResidualOps, add: Callable[[Launch], None]
    ) -> None:
        self._workspace, self._host, self._add = workspace, host, add

    def table_reader(
        self, parts: Sequence[StoredTensor], scale: float
    ) -> Callable[[np.ndarray, np.ndarray], None]:
        return self._host.table_reader(parts, scale)

    def norm_runs(
        self, x: torch.Tensor, runs: int, weight: torch.Tensor | None, eps: float, out: Operand
    ) -> None:
        (tokens, width), arguments = x.shape, (x, weight, out, float(eps))
        sizes = {"RUN": width // runs, "WIDTH": width, "warps": row_warps(width // runs)}
        self._launch(norm_runs_kernel, (tokens, runs), *arguments, **sizes)

    def take_columns(
        self, x: torch.Tensor, first: int, out: Operand, silu_scale: float = 0.0
    ) -> None:
        rows = float_rows(out)
        sizes = {"FIRST": first, "WIDTH": rows.shape[1], "STRIDE": x.shape[1]}
        self._launch(take_columns_kernel, _pieces(rows), x, out, SILU_SCALE=silu_scale, **sizes)

    def blend(
        self, normed: Operand, gates: torch.Tensor, logits: torch.Tensor, start: LayerStart
    ) -> None:
        hidden = start.result.shape[1]
        self._launch(
            blend_kernel,
            _pieces(start.result),
            *(float_rows(normed), gates, logits, start.input, start.result, start.shares),
            STREAMS=gates.shape[1] // hidden,
            HIDDEN=hidden,
            LOGITS=logits.shape[1],
            ECHO=start.echo,
        )

    def collapse(
        self, streams: torch.Tensor, logits: torch.Tensor | None, mix: HyperMix, start: LayerStart
    ) -> None:
        tokens, hidden = start.result.shape
        self._launch(
            collapse_kernel,
            (tokens, 1 if start.shares is None else 2),
            *(streams, logits, mix.scales, mix.bias, mix.norm),
            *(start.input, start.result, start.shares, float(mix.eps), float(mix.norm_eps)),
            STREAMS=mix.streams,
            HIDDEN=hidden,
            LOGITS=0 if logits is None else logits.shape[1],
            ROUNDS=mix.rounds,
            ECHO=start.echo,
            warps=row_warps(hidden),
        )

    def spread(self, result: torch.Tensor, shares: torch.Tensor, streams: torch.Tensor) -> None:
        hidden = result.shape[1]
        sizes = {"STREAMS": streams.shape[1] // hidden, "HIDDEN": hidden, "SHARES": shares.shape[1]}
        self._launch(spread_kernel, _pieces(result), result, shares, streams, **sizes)

    def add_ngrams(
        self,
        projected: torch.Tensor,
        weights: NgramWeights,
        states: torch.Tensor,
        batch: Batch,
        streams: torch.Tensor,
    ) -> None:
        for each in ngrams.add(self._workspace, projected, weights, states, batch, streams):
            self._add(each)

    def _launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        self._add(launch(kernel, grid, *arguments, early=True, **options))


def _pieces(rows: torch.Tensor) -> tuple[int, int]:
    return len(rows), ceil_div(rows.shape[1], _COLUMNS.value)
