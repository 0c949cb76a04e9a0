"""What makes a block a prediction head, which guesses the token after the next."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engine.kernels.ops import Buffer, Ops
from engine.layers.base import Connection, Norm, Source, normed_operand
from engine.weights import StoredTensor


@dataclass(frozen=True)
class Predictor:
    """The block's input joins a token's final hidden state with the next one's embedding.

    Its output passes `output_norm` and the model's own output matrix. Every rank has all of this.
    """

    token_norm: Norm
    token_weight: StoredTensor
    hidden_norm: Norm  # of each stream, or of all together
    hidden_weight: StoredTensor
    output_norm: Norm
    # With one, that hidden state is normed. With more, it is the model's streams as they end.
    streams: int = 1
    output_connection: Connection | None = None

    @property
    def residual_size(self) -> int:
        return self.streams * self.hidden_weight.shape[0]

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        norms = self.token_norm, self.hidden_norm, self.output_norm
        last = self.output_connection.dense_tensors() if self.output_connection else ()
        return self.token_weight, self.hidden_weight, *(norm.weight for norm in norms), *last

    def load(self, ops: Ops, step_tokens: int) -> Callable[[Buffer, Buffer], None]:
        """Return join(embedded, hidden), which leaves the block's input in `embedded`."""
        token_norm, token_weights = (
            ops.vector(self.token_norm.weight),
            [ops.matrix(self.token_weight)],
        )
        add_hidden = self._load_one(ops) if self.streams == 1 else self._load_each(ops, step_tokens)

        def join(embedded: Buffer, hidden: Buffer) -> None:
            normed = ops.operand("normed", len(embedded), len(token_norm))
            ops.rms_norm(embedded, token_norm, self.token_norm.eps, normed)
            ops.linear(normed, token_weights * self.streams, embedded)
            add_hidden(hidden, embedded)

        return join

    def load_download(
        self, ops: Ops, norm: Norm, connection: Connection | None, out: np.ndarray
    ) -> Callable[[Buffer], None]:
        """Return what brings a residual's last rows to `out`, as `join` takes them.

        `norm` and `connection` are those that end that residual, which may be overwritten.
        """
        if self.streams > 1:
            return lambda residual: ops.download(residual, out[: len(residual)])
        if connection:
            enter = connection.load(ops, norm, Source.SHOWN).enter
            return lambda residual: ops.download(enter(residual), out[: len(residual)])
        weights = [ops.vector(norm.weight)]

        def download(residual: Buffer) -> None:
            ops.norm_parts(residual, weights, norm.eps)
            ops.download(residual, out[: len(residual)])

        return download

    def _load_one(self, ops: Ops) -> Callable[[Buffer, Buffer], None]:
        norm, weights = self.hidden_norm.load(ops), [ops.matrix(self.hidden_weight)]
        return lambda hidden, out: ops.linear(norm(hidden), weights, out, accumulate=True)

    def _load_each(self, ops: Ops, step_tokens: int) -> Callable[[Buffer, Buffer], None]:
        """One matrix serves every stream."""
        norm, weights = ops.vector(self.hidden_norm.weight), [ops.matrix(self.hidden_weight)]
        size = self.hidden_weight.shape[0]
        choices = [
            ops.host_array((step_tokens, self.streams), "float32") for _ in range(self.streams)
        ]
        for stream, choice in enumerate(choices):
            choice[:, stream] = 1

        def add(hidden: Buffer, out: Buffer) -> None:
            result = ops.buffer("streams.result", len(hidden), size)
            shares = ops.buffer("streams.shares", len(hidden), self.streams)
            normed = normed_operand(ops, result)
            ops.norm_parts(hidden, [norm] * (self.residual_size // len(norm)), self.hidden_norm.eps)
            for stream, choice in enumerate(choices):
                ops.residuals.take_columns(hidden, stream * size, normed)
                ops.linear(normed, weights, result)
                ops.upload(choice[: len(hidden)], shares)
                ops.residuals.spread(result, shares, out)

        return add
