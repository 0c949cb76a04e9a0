"""One cached key for each group of tokens, which sparse attention reads in their place."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from engine.kernels.ops import PAGE_TOKENS, Batch, Buffer, Operand, Ops, Pooling
from engine.layers.base import Allotment, Kept, Norm
from engine.weights import StoredTensor


class LoadedKeys(NamedTuple):
    # Stores a step's keys, from its normed hidden state. Returns the rows that they were made of.
    store: Callable[[Operand, Batch], Buffer]
    pooling: Pooling
    kept: Kept


@dataclass(frozen=True)
class PooledKeys:
    """The terms are those of Pooling."""

    weight: StoredTensor  # [size, hidden], or twice as many rows if groups overlap
    norm: Norm
    norm_bias: StoredTensor | None = None
    group: int = 1
    gate: StoredTensor | None = None  # shaped as the weight
    gate_bias: StoredTensor | None = None  # [group, the gate's rows]
    turned: range = range(0)
    interleaved: bool = False
    rotary: range | None = None

    @property
    def size(self) -> int:
        return self.norm.weight.shape[0]

    @property
    def overlaps(self) -> bool:
        return self.weight.shape[0] > self.size

    @property
    def projected_size(self) -> int:
        return self.weight.shape[0] * (2 if self.gate else 1)

    @property
    def kv_bytes_per_token(self) -> int:
        return -(-PAGE_TOKENS // self.group) * 2 * self.size // PAGE_TOKENS

    @property
    def state_bytes(self) -> int:
        members = self.group * (1 + self.overlaps)
        return 4 * (members - 1) * (self.projected_size + len(self.turned))

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        tensors = self.weight, self.norm.weight, self.norm_bias, self.gate, self.gate_bias
        return tuple(each for each in tensors if each)

    def load(
        self, ops: Ops, allotment: Allotment, beside: StoredTensor | None = None
    ) -> LoadedKeys:
        """The same product gives the outputs of `beside`, as the rows' last columns."""
        inputs = [each for each in (self.weight, self.gate, beside) if each]
        weights, width = list(map(ops.matrix, inputs)), sum(each.shape[0] for each in inputs)
        pooling = Pooling(
            size=self.size,
            group=self.group,
            norm=ops.vector(self.norm.weight),
            eps=self.norm.eps,
            norm_bias=ops.vector(self.norm_bias) if self.norm_bias else None,
            gate_bias=ops.vector(self.gate_bias) if self.gate_bias else None,
            overlaps=self.overlaps,
            turned=self.turned,
            interleaved=self.interleaved,
            rotary=self.rotary,
        )
        pages, floats = ops.kv_pages(allotment.kv_pages, pooling), self.state_bytes // 4
        states = ops.allocate((allotment.state_slots, floats), "float32") if floats else None

        def store(normed: Operand, batch: Batch) -> Buffer:
            projected = ops.buffer("unpooled", len(batch.index), width)
            ops.linear(normed, weights, projected)
            ops.pool_keys(projected, pooling, pages, states, batch)
            return projected

        return LoadedKeys(store, pooling, Kept(pages, states))
