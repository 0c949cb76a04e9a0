"""Gemma's blocks, which norm each layer's result too before they add it to the residual."""

from dataclasses import dataclass
from functools import partial

from engine.kernels.ops import Batch, Buffer, Operand, Ops, Routing
from engine.layers.base import Allotment, Apply, Link, Norm, Source, normed_operand
from engine.layers.feed_forward import MixtureOfExperts
from engine.weights import StoredTensor


@dataclass(frozen=True)
class Sandwich:
    """A Connection. Its ops round alike on every card, so all ranks use their own input."""

    after: Norm
    scale: float = 1.0  # of the whole residual, afterwards

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return (self.after.weight,)

    def load(self, ops: Ops, norm: Norm, source: Source) -> Link:
        before, after = ops.vector(norm.weight), ops.vector(self.after.weight)

        def enter(residual: Buffer) -> Buffer:
            result = ops.buffer("result", *residual.shape)
            ops.clear(result)
            ops.rms_norm(residual, before, norm.eps, normed_operand(ops, residual))
            return result

        def leave(result: Buffer, residual: Buffer) -> None:
            ops.add_normed(result, after, self.after.eps, self.scale, residual)

        return Link(enter, leave)


@dataclass(frozen=True)
class Branches:
    """The Connection of a BranchedMixture: norms for its other inputs, and for its two results."""

    whole: Sandwich
    before_shared: Norm
    before_router: Norm
    after_shared: Norm
    after_routed: Norm

    @property
    def _norms(self) -> tuple[Norm, ...]:
        return self.before_shared, self.before_router, self.after_shared, self.after_routed

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return *self.whole.dense_tensors(), *(norm.weight for norm in self._norms)

    def load(self, ops: Ops, norm: Norm, source: Source) -> Link:
        whole, eps = self.whole.load(ops, norm, source), norm.eps
        *before, after_shared, after_routed = (ops.vector(each.weight) for each in self._norms)

        def enter(residual: Buffer) -> Buffer:
            result = whole.enter(residual)
            shared, *inputs = _branch_memory(ops, residual)
            ops.clear(shared)
            for weight, operand in zip(before, inputs, strict=True):
                ops.rms_norm(residual, weight, eps, operand)
            return result

        def leave(routed: Buffer, residual: Buffer) -> None:
            total = _branch_memory(ops, residual)[0]
            ops.norm_parts(total, [after_shared], eps)
            ops.add_normed(routed, after_routed, eps, 1.0, total)
            whole.leave(total, residual)

        return Link(enter, leave)


class BranchedMixture(MixtureOfExperts):
    """Its shared expert's result is normed by itself, and so ranks add it up by itself."""

    def load(self, ops: Ops, allotment: Allotment) -> Apply:
        add_shared = self.shared.load_matrices(ops) if self.shared else None
        add_routed = self.load_routed(ops, allotment)

        def apply(routed: Buffer, batch: Batch) -> Routing:
            shared, shared_input, router_input = _branch_memory(ops, routed)
            meanwhile = partial(add_shared, shared_input, shared) if add_shared else None
            routing = add_routed(normed_operand(ops, routed), router_input, routed, meanwhile)
            if allotment.sharded:
                ops.all_reduce(shared, None)
            return routing

        return apply


def _branch_memory(ops: Ops, rows: Buffer) -> tuple[Buffer, Operand, Operand]:
    """The shared expert's result and input, and the router's input."""
    shared, router = (ops.operand(name, *rows.shape) for name in ("shared_input", "router_input"))
    return ops.buffer("shared_result", *rows.shape), shared, router
