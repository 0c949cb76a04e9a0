"""What all layers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from engine.kernels.ops import Batch, Buffer, ExpertShare, KvPages, Operand, Ops, Routing
from engine.weights import StoredTensor

# Adds a layer's output to the hidden state, in place. Returns the routing that it chose, if any.
Apply: TypeAlias = Callable[[Buffer, Batch], Routing | None]


class LoadedAttention(NamedTuple):
    apply: Apply
    # What it keeps of sequences, with a row for each page or slot. A rank without heads has none.
    kv: KvPages | None
    states: Buffer | None = None


@dataclass(frozen=True)
class Allotment:
    """What the placement grants a block."""

    kv_pages: int
    experts: ExpertShare
    # Ranks add up their hidden states after each layer, so only one of them keeps what came before.
    keeps_residual: bool = True
    state_slots: int = 0


@dataclass(frozen=True)
class Norm:
    weight: StoredTensor
    eps: float

    def load(self, ops: Ops, keeps_residual: bool = True) -> Callable[[Buffer], Operand]:
        weight = ops.vector(self.weight)

        def apply(hidden: Buffer) -> Operand:
            normed = ops.operand("normed", *hidden.shape)
            ops.rms_norm(hidden, weight, self.eps, normed)
            if not keeps_residual:
                ops.clear(hidden)
            return normed

        return apply


@dataclass(frozen=True)
class Linear:
    weight: StoredTensor
    bias: StoredTensor | None = None

    def tensors(self) -> tuple[StoredTensor, ...]:
        return (self.weight,) if self.bias is None else (self.weight, self.bias)

    def outputs(self, part: range) -> "Linear":
        bias = self.bias.rows(part.start, part.stop) if self.bias else None
        return Linear(self.weight.rows(part.start, part.stop), bias)

    def inputs(self, part: range) -> "Linear":
        """The parts' outputs add up to the whole's, so the bias goes with the first."""
        return Linear(self.weight.columns(part.start, part.stop), self.bias if 0 in part else None)


def absent(ops: Ops, allotment: Allotment) -> Apply:
    """A layer of which this rank has no share."""
    return lambda hidden, batch: None if allotment.keeps_residual else ops.clear(hidden)
