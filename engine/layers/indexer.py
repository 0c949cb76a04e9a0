"""Sparse attention's indexer: a few cheap heads that choose the keys which a token attends to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from engine.kernels.ops import Batch, IndexHeads, Operand, Ops
from engine.layers.base import Allotment, Kept, Norm
from engine.layers.pooled_keys import PooledKeys
from engine.weights import StoredTensor


class LoadedIndexer(NamedTuple):
    # Fills Batch.selected, from the normed hidden state and from what queries are made of.
    select: Callable[[Operand, Operand, Batch], None]
    kept: tuple[Kept, ...] = ()


@dataclass(frozen=True)
class Indexer:
    """Every rank runs all of it: a score is a sum over its heads."""

    query: StoredTensor  # [heads * size, inputs], from the same inputs as attention's own queries
    keys: PooledKeys
    kept: int  # groups
    head_weights: StoredTensor | None = None  # [heads, hidden]; without them, all count alike
    query_norm: Norm | None = None

    @property
    def group(self) -> int:
        return self.keys.group

    @property
    def heads(self) -> int:
        return self.query.shape[0] // self.keys.size

    @property
    def kv_bytes_per_token(self) -> int:
        return self.keys.kv_bytes_per_token

    @property
    def state_bytes(self) -> int:
        return self.keys.state_bytes

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        own = self.query, self.head_weights, self.query_norm.weight if self.query_norm else None
        return *self.keys.dense_tensors(), *(each for each in own if each)

    def load(self, ops: Ops, allotment: Allotment) -> LoadedIndexer:
        keys, query = self.keys.load(ops, allotment, self.head_weights), [ops.matrix(self.query)]
        query_norm = ops.vector(self.query_norm.weight) if self.query_norm else None
        heads = IndexHeads(self.heads, keys.pooling, self.head_weights is not None, query_norm)

        def select(normed: Operand, query_inputs: Operand, batch: Batch) -> None:
            projected = keys.store(normed, batch)
            queries = ops.buffer("index_queries", len(projected), self.query.shape[0], "narrow")
            ops.linear(query_inputs, query, queries)
            ops.select_keys(queries, projected, heads, keys.kept.kv, batch)

        return LoadedIndexer(select, (keys.kept,))


@dataclass(frozen=True)
class SharedSelection:
    """In place of an indexer: the last one's choice holds for this layer too."""

    kept: int
    group: int = 1

    kv_bytes_per_token = state_bytes = 0

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return ()

    def load(self, ops: Ops, allotment: Allotment) -> LoadedIndexer:
        return LoadedIndexer(lambda normed, query_inputs, batch: None)


# Of a layer that attends to every key.
NO_INDEXER = SharedSelection(kept=0, group=0)
