"""How layers are joined to a residual of several streams.

Every rank keeps all the streams, so ranks still add up only one layer's result.
"""

from collections.abc import Callable
from dataclasses import dataclass

from engine.kernels.ops import Buffer, Ops
from engine.kernels.residual_ops import HyperMix, LayerStart
from engine.layers.base import Link, Norm, Source, normed_operand
from engine.weights import StoredTensor


@dataclass(frozen=True)
class GatedStreams:
    """Qwen's: a gate of low rank on each column of the streams, which the layer's norm covers."""

    streams: int
    down: StoredTensor  # [rank, streams * hidden]
    up: StoredTensor  # [streams * hidden, rank]
    inject: StoredTensor | None = None  # [streams, streams * hidden], unless they end here

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return self.up, *self._inputs

    @property
    def _inputs(self) -> tuple[StoredTensor, ...]:
        return (self.down, self.inject) if self.inject else (self.down,)

    def load(self, ops: Ops, norm: Norm, source: Source) -> Link:
        weight, up = ops.vector(norm.weight), [ops.matrix(self.up)]
        inputs = [ops.matrix(each) for each in self._inputs]
        (width, rank), shares = self.up.shape, self.streams if self.inject else 0

        def read(streams: Buffer, start: LayerStart) -> None:
            tokens = len(streams)
            normed = ops.operand("streams.normed", tokens, width)
            logits = ops.buffer("streams.logits", tokens, rank + shares, "narrow")
            inner = ops.operand("streams.inner", tokens, rank)
            gates = ops.buffer("streams.gates", tokens, width, "narrow")
            ops.residuals.norm_runs(streams, self.streams, weight, norm.eps, normed)
            ops.linear(normed, inputs, logits)
            ops.residuals.take_columns(logits, 0, inner, silu_scale=1 / self.streams)
            ops.linear(inner, up, gates)
            ops.residuals.blend(normed, gates, logits, start)

        return _link(ops, read, width // self.streams, shares, source)


@dataclass(frozen=True)
class HyperConnection:
    """DeepSeek's, as HyperMix describes it. Without weights, it takes the streams' mean."""

    streams: int
    rounds: int = 0
    eps: float = 0.0
    # The logits' matrix, their scales and their bias.
    weights: tuple[StoredTensor, StoredTensor, StoredTensor] | None = None

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return self.weights or ()

    def load(self, ops: Ops, norm: Norm, source: Source) -> Link:
        matrix, scales, bias, count = [], None, None, 0
        if self.weights:
            matrix, count = [ops.matrix(self.weights[0])], self.weights[0].shape[0]
            scales, bias = map(ops.vector, self.weights[1:])
        weight = ops.vector(norm.weight)
        mix = HyperMix(self.streams, self.rounds, self.eps, scales, bias, weight, norm.eps)

        def read(streams: Buffer, start: LayerStart) -> None:
            logits = ops.buffer("streams.logits", len(streams), count) if matrix else None
            if matrix:
                normed = ops.operand("streams.normed", *streams.shape)
                ops.residuals.norm_runs(streams, 1, None, norm.eps, normed)
                ops.linear(normed, matrix, logits)
            ops.residuals.collapse(streams, logits, mix, start)

        return _link(ops, read, norm.weight.shape[0], max(count - self.streams, 0), source)


def _link(
    ops: Ops, read: Callable[[Buffer, LayerStart], None], hidden: int, shares: int, source: Source
) -> Link:
    def shares_of(tokens: int) -> Buffer | None:
        return ops.buffer("streams.shares", tokens, shares) if shares else None

    def enter(streams: Buffer) -> Buffer:
        result = ops.buffer("streams.result", len(streams), hidden)
        normed = normed_operand(ops, result)
        echo = source in (Source.GIVEN, Source.SHOWN)
        read(streams, LayerStart(normed, result, shares_of(len(streams)), echo))
        if source in (Source.GIVEN, Source.TAKEN):
            ops.all_reduce(result, None)
            ops.residuals.take_columns(result, 0, normed)
            ops.clear(result)
        return result

    def leave(result: Buffer, streams: Buffer) -> None:
        ops.residuals.spread(result, shares_of(len(streams)), streams)

    return Link(enter, leave)
