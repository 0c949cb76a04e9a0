"""The part of the op interface for a residual of several streams, which lie side by side in a row.

A layer's input is read from all the streams, and its result is spread over them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from engine.weights import StoredTensor

if TYPE_CHECKING:
    from engine.kernels.ops import Batch, Buffer, Operand

STREAM_COUNTS = 2, 4, 8


class LayerStart(NamedTuple):
    """What reading the streams gives."""

    input: "Operand"
    result: "Buffer"  # is cleared, or with `echo` gets the input's values
    shares: "Buffer | None"  # for `spread`, unless the streams end here
    echo: bool = False


@dataclass(frozen=True)
class HyperMix:
    """How a hyper-connection treats a row of logits: [reads | writes | streams * streams moves].

    Each kind is multiplied by its scale, and the bias is added. The input is the RMS norm of the
    streams' sum, each weighted by sigmoid(read) + eps. The shares are 2 * sigmoid(write), then the
    moves' softmax by rows + eps, balanced by `rounds` of Sinkhorn's iteration that end on columns.
    With no shares there are only reads, and with no logits the streams weigh the same.
    """

    streams: int
    rounds: int
    eps: float
    scales: "Buffer | None"
    bias: "Buffer | None"
    norm: "Buffer"
    norm_eps: float


@dataclass(frozen=True)
class NgramWeights:
    """How a row of [a key for each stream | value] joins the streams. Norms are by stream.

    A stream scores s = key_norm(key) . query_norm(stream) / sqrt(hidden), and gains
    v = sigmoid(sign(s) * sqrt(|s|)) * value, and the SiLU of a causal convolution of value_norm(v).
    """

    key_norm: "Buffer"
    query_norm: "Buffer"
    value_norm: "Buffer"
    convolution: "Buffer"  # float32 [taps * streams * hidden], the oldest tap first; at most 8 taps
    dilation: int
    eps: float


class ResidualOps(Protocol):
    def table_reader(
        self, parts: Sequence[StoredTensor], scale: float
    ) -> Callable[[np.ndarray, np.ndarray], None]:
        """Return read(rows, out) for matrices stacked by rows, which stay in their files."""

    def norm_runs(
        self, x: "Buffer", runs: int, weight: "Buffer | None", eps: float, out: "Operand"
    ) -> None:
        """RMS-norm that many equal runs of each row, each by itself."""

    def take_columns(
        self, x: "Buffer", first: int, out: "Operand", silu_scale: float = 0.0
    ) -> None:
        """As many as `out` has. With a `silu_scale`, they become silu(silu_scale * x)."""

    def blend(
        self, normed: "Operand", gates: "Buffer", logits: "Buffer", start: LayerStart
    ) -> None:
        """The input is the streams' mean of sigmoid(gates) * normed, which may be overwritten.

        The shares are 2 * sigmoid(logit / streams), for the last logits of each row.
        """

    def collapse(
        self, streams: "Buffer", logits: "Buffer | None", mix: HyperMix, start: LayerStart
    ) -> None: ...

    def spread(self, result: "Buffer", shares: "Buffer", streams: "Buffer") -> None:
        """Stream i gains shares[i] * result.

        Any further shares are a matrix [from, to], by which the streams are mixed first.
        """

    def add_ngrams(
        self,
        projected: "Buffer",
        weights: NgramWeights,
        states: "Buffer",
        batch: "Batch",
        streams: "Buffer",
    ) -> None:
        """`states` is float32 [slots, (taps - 1) * dilation * streams * hidden]."""
