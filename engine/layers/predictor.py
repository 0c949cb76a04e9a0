"""What makes a block a prediction head, which guesses the token after the next."""

from collections.abc import Callable
from dataclasses import dataclass

from engine.kernels.ops import Buffer, Ops
from engine.layers.base import Norm
from engine.weights import StoredTensor


@dataclass(frozen=True)
class Predictor:
    """The block's input joins a token's final, normed hidden state with the next one's embedding.

    Its output passes `output_norm` and the model's own output matrix. Every rank has all of this.
    """

    token_norm: Norm
    token_weight: StoredTensor
    hidden_norm: Norm
    hidden_weight: StoredTensor
    output_norm: Norm

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        norms = self.token_norm, self.hidden_norm, self.output_norm
        return self.token_weight, self.hidden_weight, *(norm.weight for norm in norms)

    def load(self, ops: Ops) -> Callable[[Buffer, Buffer], None]:
        """Return join(embedded, hidden), which leaves the block's input in `embedded`."""
        token_norm, hidden_norm = self.token_norm.load(ops), self.hidden_norm.load(ops)
        token_weights, hidden_weights = (
            [ops.matrix(weight)] for weight in (self.token_weight, self.hidden_weight)
        )

        def join(embedded: Buffer, hidden: Buffer) -> None:
            ops.linear(token_norm(embedded), token_weights, embedded)
            ops.linear(hidden_norm(hidden), hidden_weights, embedded, accumulate=True)

        return join
