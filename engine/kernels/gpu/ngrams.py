"""N-gram embeddings on their way into the streams: a gate, then a dilated convolution.

A slot holds the convolution's last inputs, oldest first.
"""

import torch
import triton
import triton.language as tl

from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.ptx import await_inputs
from engine.kernels.gpu.recurrent import read_pass, sigmoid
from engine.kernels.gpu.rows import inverse_rms, row_warps
from engine.kernels.gpu.tiles import ceil_div
from engine.kernels.ops import Batch
from engine.kernels.residual_ops import NgramWeights

_COLUMNS = tl.constexpr(512)


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor, eps: tl.tensor, HIDDEN: tl.constexpr) -> tl.tensor:
    across = tl.arange(0, x.shape[0])
    weights = tl.load(weight + tl.program_id(1) * HIDDEN + across, across < HIDDEN, 0.0)
    return x * inverse_rms(tl.sum(x * x), eps, HIDDEN) * weights


@triton.jit
def ngram_gate_kernel(
    projected: tl.tensor,
    norms: tl.tuple,
    streams: tl.tensor,
    mixed: tl.tensor,
    eps: tl.tensor,
    HIDDEN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One stream of one token."""
    await_inputs()
    token, across = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(HIDDEN))
    columns, inside = tl.program_id(1) * HIDDEN + across, across < HIDDEN
    row, at = projected + token * (WIDTH + HIDDEN), token * WIDTH + columns
    key = _normed(tl.load(row + columns, inside, 0.0).to(tl.float32), norms[0], eps, HIDDEN)
    stream = tl.load(streams + at, inside, 0.0)
    score = tl.sum(key * _normed(stream, norms[1], eps, HIDDEN)) * HIDDEN**-0.5
    sign = tl.where(score > 0, 1.0, tl.where(score < 0, -1.0, score))
    gate = sigmoid(sign * tl.sqrt(tl.maximum(tl.abs(score), 1e-6)))
    value = gate * tl.load(row + WIDTH + across, inside, 0.0).to(tl.float32)
    tl.store(streams + at, stream + value, inside)
    tl.store(mixed + at, _normed(value, norms[2], eps, HIDDEN), inside)


@triton.jit
def _input(
    mixed: tl.tensor,
    past: tl.tensor,
    row: tl.tensor,
    first: tl.tensor,
    inside: tl.tensor,
    resumed: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A row before the pass's first comes from its state, which ends at `past`."""
    own = tl.load(mixed + row * WIDTH, inside & (row >= first), 0.0).to(tl.float32)
    return own + tl.load(past + (row - first) * WIDTH, inside & resumed & (row < first), 0.0)


@triton.jit
def ngram_convolve_kernel(
    mixed: tl.tensor,
    weights: tl.tensor,
    states: tl.tensor,
    sequences: tl.tensor,
    passes: tl.tensor,
    streams: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
) -> None:
    await_inputs()
    HISTORY: tl.constexpr = (TAPS - 1) * DILATION
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    inside = columns < WIDTH
    first, stop, source, target, cut, spare = read_pass(passes, tl.load(sequences + token))
    rows, past = mixed + columns, states + (source.to(tl.int64) + 1) * HISTORY * WIDTH + columns
    total = tl.zeros(columns.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        x = _input(rows, past, token - HISTORY + tap * DILATION, first, inside, source >= 0, WIDTH)
        total += x * tl.load(weights + tap * WIDTH + columns, inside, 0.0)
    at = streams + token * WIDTH + columns
    tl.store(at, tl.load(at, inside, 0.0) + total * sigmoid(total), inside)
    if (token + 1 == stop) | (token + 1 == cut):
        slot = tl.where(token + 1 == stop, target, spare).to(tl.int64)
        for i in range(HISTORY):
            kept = _input(rows, past, token + 1 - HISTORY + i, first, inside, source >= 0, WIDTH)
            tl.store(states + (slot * HISTORY + i) * WIDTH + columns, kept, inside)


def add(
    workspace: Workspace,
    projected: torch.Tensor,
    weights: NgramWeights,
    states: torch.Tensor,
    batch: Batch,
    streams: torch.Tensor,
) -> list[Launch]:
    tokens, width = streams.shape
    hidden = projected.shape[1] - width
    mixed = workspace.buffer("ngrams.mixed", tokens, width, "narrow")
    norms = weights.key_norm, weights.query_norm, weights.value_norm
    return [
        launch(
            ngram_gate_kernel,
            (tokens, width // hidden),
            *(projected, norms, streams, mixed, float(weights.eps)),
            HIDDEN=hidden,
            WIDTH=width,
            warps=row_warps(hidden),
            early=True,
        ),
        launch(
            ngram_convolve_kernel,
            (tokens, ceil_div(width, _COLUMNS.value)),
            *(mixed, weights.convolution, states, batch.sequence, batch.passes, streams),
            WIDTH=width,
            TAPS=len(weights.convolution) // width,
            DILATION=weights.dilation,
            early=True,
        ),
    ]
