"""N-gram embeddings: rows of a huge table, chosen by hashes of the last few tokens."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engine.kernels.ops import Batch, Buffer, Ops
from engine.kernels.residual_ops import NgramWeights
from engine.layers.base import Allotment, Lookup, Norm
from engine.weights import StoredTensor


@dataclass(frozen=True)
class NgramHash:
    """Equally many heads hash the last two tokens, the last three, and so on."""

    multipliers: tuple[int, ...]  # for each token, the newest first
    # Each head's rows of the table.
    firsts: tuple[int, ...]
    sizes: tuple[int, ...]
    boundary: int  # the token that stands for all before it, and for those before the start

    def rows(self, recent: np.ndarray) -> np.ndarray:
        """[tokens, heads], from the ids that a Lookup is given."""
        hidden = recent < 0
        hidden[:, 1:] |= np.logical_or.accumulate(recent[:, 1:] == self.boundary, axis=1)
        products = np.where(hidden, self.boundary, recent) * np.array(self.multipliers, np.int64)
        hashes = np.bitwise_xor.accumulate(products, axis=1)[:, 1:]
        by_head = hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1)
        rows: np.ndarray = by_head % self.sizes + self.firsts
        return rows


@dataclass(frozen=True)
class NgramEmbedding:
    """Names are as in NgramWeights. The table stays in its files, and the host reads its rows."""

    hash: NgramHash
    table: tuple[StoredTensor, ...]  # its parts, stacked by rows
    table_scale: float
    keys: StoredTensor  # [streams * hidden, heads * the table's width]
    value: StoredTensor  # [hidden, the same]
    norms: tuple[Norm, Norm, Norm]  # of keys, queries and values
    convolution: StoredTensor  # [streams * hidden, taps]

    @property
    def dilation(self) -> int:
        return len(self.hash.multipliers)

    @property
    def embedded_size(self) -> int:
        return self.keys.shape[1]

    @property
    def state_bytes(self) -> int:
        channels, taps = self.convolution.shape
        return 4 * channels * (taps - 1) * self.dilation

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return self.keys, self.value, self.convolution, *(norm.weight for norm in self.norms)

    def load(
        self, ops: Ops, allotment: Allotment
    ) -> tuple[Callable[[Buffer, Batch], None], Buffer]:
        """Return what adds them to the streams, and the state that it keeps."""
        read, size = ops.residuals.table_reader(self.table, self.table_scale), self.embedded_size

        def fill(recent: np.ndarray, out: np.ndarray) -> None:
            read(self.hash.rows(recent), out)

        length = len(self.hash.multipliers)
        fetch = allotment.look_up(Lookup("ngrams.rows", size, "float32", length, fill))
        matrices = [ops.matrix(self.keys), ops.matrix(self.value)]
        key_norm, query_norm, value_norm = (ops.vector(norm.weight) for norm in self.norms)
        taps = ops.vector(self.convolution.head_rows_transposed(1, 0, self.convolution.shape[0]))
        eps = self.norms[0].eps
        weights = NgramWeights(key_norm, query_norm, value_norm, taps, self.dilation, eps)
        states = ops.allocate((allotment.state_slots, self.state_bytes // 4), "float32")
        width = self.keys.shape[0] + self.value.shape[0]

        def apply(streams: Buffer, batch: Batch) -> None:
            tokens = len(streams)
            embedded = ops.operand("ngrams.embedded", tokens, size)
            projected = ops.buffer("ngrams.projected", tokens, width, "narrow")
            ops.residuals.take_columns(fetch(tokens), 0, embedded)
            ops.linear(embedded, matrices, projected)
            ops.residuals.add_ngrams(projected, weights, states, batch, streams)

        return apply, states
