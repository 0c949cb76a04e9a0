"""The CPU's ops for a residual of several streams."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from engine.kernels.ops import Batch
from engine.kernels.residual_ops import HyperMix, LayerStart, NgramWeights
from engine.kernels.row_table import RowTable
from engine.native import native
from engine.weights import StoredTensor


class CpuResiduals:
    """`program` gives the one that is being written, and `buffer` working memory."""

    def __init__(
        self,
        processor: native.Processor,
        program: Callable[[], native.Program],
        buffer: Callable[[str, int, int], np.ndarray],
    ) -> None:
        self._processor, self._program, self._buffer = processor, program, buffer

    def table_reader(
        self, parts: Sequence[StoredTensor], scale: float
    ) -> Callable[[np.ndarray, np.ndarray], None]:
        return RowTable(self._processor, parts, scale).read

    def norm_runs(
        self, x: np.ndarray, runs: int, weight: np.ndarray | None, eps: float, out: np.ndarray
    ) -> None:
        self._program().norm_runs(x, runs, _or_ones(weight, x.shape[1]), eps, out)

    def take_columns(
        self, x: np.ndarray, first: int, out: np.ndarray, silu_scale: float = 0.0
    ) -> None:
        self._program().take_columns(x, first, silu_scale, out)

    def blend(
        self, normed: np.ndarray, gates: np.ndarray, logits: np.ndarray, start: LayerStart
    ) -> None:
        self._program().blend(normed, gates, logits, _arrays(start), start.echo)

    def collapse(
        self, streams: np.ndarray, logits: np.ndarray | None, mix: HyperMix, start: LayerStart
    ) -> None:
        self._program().collapse(
            streams,
            _or_ones(logits, len(streams), 0),
            mix.streams,
            mix.rounds,
            mix.eps,
            (_or_ones(mix.scales, 0), _or_ones(mix.bias, 0), mix.norm),
            mix.norm_eps,
            _arrays(start),
            start.echo,
        )

    def spread(self, result: np.ndarray, shares: np.ndarray, streams: np.ndarray) -> None:
        self._program().spread(result, shares, streams)

    def add_ngrams(
        self,
        projected: np.ndarray,
        weights: NgramWeights,
        states: np.ndarray,
        batch: Batch,
        streams: np.ndarray,
    ) -> None:
        self._program().add_ngrams(
            projected,
            (weights.key_norm, weights.query_norm, weights.value_norm, weights.convolution),
            weights.dilation,
            weights.eps,
            states,
            batch.passes,
            self._buffer("streams.normed", *streams.shape),
            streams,
        )


def _arrays(start: LayerStart) -> tuple[np.ndarray, ...]:
    return start.input, start.result, _or_ones(start.shares, len(start.result), 0)


def _or_ones(array: np.ndarray | None, *shape: int) -> np.ndarray:
    return _ones(shape) if array is None else array


@cache
def _ones(shape: tuple[int, ...]) -> np.ndarray:
    return np.ones(shape, np.float32)
