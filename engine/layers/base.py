"""What all layers share."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from engine.kernels.ops import Batch, Buffer, ExpertShare, KvPages, Operand, Ops, Routing
from engine.weights import StoredTensor

# The most tokens before its own that a token's Lookup can depend on.
LOOK_BACK = 7

# Adds a layer's output to the hidden state, in place. Returns the routing that it chose, if any.
Apply: TypeAlias = Callable[[Buffer, Batch], Routing | None]


class Kept(NamedTuple):
    """What a part of a layer keeps of sequences, as in LoadedAttention."""

    kv: KvPages | None
    states: Buffer | None


class LoadedAttention(NamedTuple):
    apply: Apply
    # What it keeps of sequences, with a row for each page or slot. A rank without heads has none.
    kv: KvPages | None
    states: Buffer | None = None
    parts: tuple[Kept, ...] = ()


class Lookup(NamedTuple):
    """A row for each token, which the host finds before a step."""

    name: str
    width: int
    dtype: str
    length: int  # it depends on a token and on those before it, so many in all
    # fill(ids, rows). The ids are int64 [tokens, length], newest first, and -1 before the start.
    fill: Callable[[np.ndarray, np.ndarray], None]


def _no_host(lookup: Lookup) -> Callable[[int], Buffer]:
    raise ValueError(f"only a stage can look up {lookup.name}")


@dataclass(frozen=True)
class Allotment:
    """What the placement grants a block."""

    kv_pages: int
    experts: ExpertShare
    # Ranks add up their hidden states after each layer, so only one of them keeps what came before.
    keeps_residual: bool = True
    state_slots: int = 0
    sharded: bool = False  # whether other ranks run the rest of each layer
    # Returns the op that brings a lookup's rows, for a step of so many tokens.
    look_up: Callable[[Lookup], Callable[[int], Buffer]] = _no_host


def normed_operand(ops: Ops, hidden: Buffer) -> Operand:
    """Where a layer finds its input."""
    return ops.operand("normed", *hidden.shape)


@dataclass(frozen=True)
class Norm:
    weight: StoredTensor
    eps: float

    def load(self, ops: Ops, keeps_residual: bool = True) -> Callable[[Buffer], Operand]:
        weight = ops.vector(self.weight)

        def apply(hidden: Buffer) -> Operand:
            normed = normed_operand(ops, hidden)
            ops.rms_norm(hidden, weight, self.eps, normed)
            if not keeps_residual:
                ops.clear(hidden)
            return normed

        return apply


class AppliedNorm(Norm):
    """A layer's norm, which its Connection has applied already."""

    def load(self, ops: Ops, keeps_residual: bool = True) -> Callable[[Buffer], Operand]:
        return lambda result: normed_operand(ops, result)


class Source(Enum):
    """Whose input a layer takes. Unlike cards round differently, but must all route alike."""

    OWN = auto()
    GIVEN = auto()  # its own, which the other ranks take too
    TAKEN = auto()
    SHOWN = auto()  # its own, which `enter` returns in place of zeros


class Link(NamedTuple):
    # From the residual, it fills `normed_operand` and returns zeros, to which the layer adds.
    enter: Callable[[Buffer], Buffer]
    leave: Callable[[Buffer, Buffer], None]  # takes that result into the residual


class Connection(Protocol):
    """Joins a layer to the residual, in place of a norm before it and a plain sum after it."""

    def dense_tensors(self) -> tuple[StoredTensor, ...]: ...

    def load(self, ops: Ops, norm: Norm, source: Source) -> Link: ...


def load_last_norm(
    ops: Ops, norm: Norm, connection: Connection | None
) -> Callable[[Buffer], Operand]:
    """Return what turns the residual into the input of the output matrix."""
    if connection is None:
        return norm.load(ops)
    enter = connection.load(ops, norm, Source.OWN).enter
    return lambda residual: normed_operand(ops, enter(residual))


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
