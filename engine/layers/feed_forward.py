"""The two kinds of feed-forward layer: one gated MLP, or a routed mixture of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from engine.kernels.ops import (
    NO_DEFERRAL,
    SWIGLU,
    Activation,
    Batch,
    Buffer,
    Deferral,
    ExpertWeights,
    Gating,
    Operand,
    Ops,
    Routing,
)
from engine.layers.base import Allotment, Apply, Norm, absent
from engine.layers.sharding import Share, input_unit
from engine.layers.token_routing import load_table_router
from engine.weights import StoredTensor

Meanwhile: TypeAlias = Callable[[], None] | None
# From the experts' input and the router's, it adds the routed experts' output to a buffer.
AddRouted: TypeAlias = Callable[[Operand, Operand, Buffer, Meanwhile], Routing]


@dataclass(frozen=True)
class GatedMlp:
    norm: Norm
    gate: StoredTensor
    up: StoredTensor
    down: StoredTensor
    residual_scale: float = 1.0
    output_gate: StoredTensor | None = None  # [1, hidden]; its sigmoid scales the result
    activation: Activation = SWIGLU

    @property
    def width(self) -> int:
        return self.gate.shape[0]

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        output_gate = (self.output_gate,) if self.output_gate else ()
        return self.norm.weight, self.gate, self.up, self.down, *output_gate

    def shard(self, share: Share) -> "GatedMlp":
        part = share.cut(self.width, input_unit(self.down))
        gate, up = (each.rows(part.start, part.stop) for each in (self.gate, self.up))
        return replace(self, gate=gate, up=up, down=self.down.columns(part.start, part.stop))

    def load(self, ops: Ops, allotment: Allotment) -> Apply:
        if not self.width:
            return absent(ops, allotment)
        norm, add = self.norm.load(ops, allotment.keeps_residual), self.load_matrices(ops)
        return lambda hidden, batch: add(norm(hidden), hidden)

    def load_matrices(self, ops: Ops) -> Callable[[Operand, Buffer], None]:
        """Return what adds the output for an input that is already normed."""
        gate, up, down = ops.matrix(self.gate), ops.matrix(self.up), ops.matrix(self.down)
        output_gate = [ops.matrix(self.output_gate)] if self.output_gate else None

        def add(normed: Operand, hidden: Buffer) -> None:
            inner = ops.operand("inner", hidden.shape[0], self.width)
            ops.gated(normed, gate, up, inner, self.activation)
            if output_gate:
                gates = ops.buffer("gates", hidden.shape[0], 1)
                ops.linear(normed, output_gate, gates)
                ops.sigmoid_gate(gates, inner)
            ops.linear(inner, [down], hidden, scale=self.residual_scale, accumulate=True)

        return add


@dataclass(frozen=True)
class MixtureOfExperts:
    norm: Norm
    router: StoredTensor
    experts: ExpertWeights
    top_k: int
    gating: Gating  # loading fills in its bias, from `gating_bias`
    routed_scale: float = 1.0
    gating_bias: StoredTensor | None = None
    shared: GatedMlp | None = None  # the experts that every token uses, behind the same norm
    deferral: Deferral = NO_DEFERRAL
    router_bias: StoredTensor | None = None  # of the logits
    token_experts: StoredTensor | None = None  # [vocabulary, top_k]; it stays on the host

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        vectors = filter(None, (self.gating_bias, self.router_bias, *self.experts.vectors))
        shared = self.shared.dense_tensors()[1:] if self.shared else ()
        return self.norm.weight, self.router, *vectors, *shared

    def shard(self, share: Share) -> "MixtureOfExperts":
        """Every rank routes. The placement deals out whole experts."""
        shared = self.shared.shard(share) if self.shared else None
        return replace(self, shared=shared if shared and shared.width else None)

    def load(self, ops: Ops, allotment: Allotment) -> Apply:
        norm = self.norm.load(ops, allotment.keeps_residual)
        add_shared = self.shared.load_matrices(ops) if self.shared else None
        add_routed = self.load_routed(ops, allotment)

        def apply(hidden: Buffer, batch: Batch) -> Routing:
            normed = norm(hidden)
            meanwhile = partial(add_shared, normed, hidden) if add_shared else None
            return add_routed(normed, normed, hidden, meanwhile)

        return apply

    def load_routed(self, ops: Ops, allotment: Allotment) -> AddRouted:
        bias = ops.vector(self.gating_bias) if self.gating_bias else None
        bank = ops.expert_bank(self.experts, self.top_k, allotment.experts)
        router_bias = ops.vector(self.router_bias) if self.router_bias else None
        if self.token_experts:
            route = load_table_router(ops, allotment, self.token_experts, self.router, self.gating)
        else:
            route = ops.router(self.router, replace(self.gating, bias=bias), bank, router_bias)

        def add(x: Operand, routed_by: Operand, out: Buffer, meanwhile: Meanwhile) -> Routing:
            tokens = out.shape[0]
            routing = Routing(
                ops.buffer("routed_experts", tokens, self.top_k, "int32"),
                ops.buffer("routed_weights", tokens, self.top_k),
            )
            route(routed_by, routing)
            scale, deferral = self.routed_scale, self.deferral
            ops.mix_experts(x, bank, routing, scale, out, meanwhile=meanwhile, deferral=deferral)
            return routing

        return add
