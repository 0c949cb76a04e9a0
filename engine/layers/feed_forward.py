"""The two kinds of feed-forward layer: one gated MLP, or a routed mixture of them."""

from dataclasses import dataclass, replace

from engine.kernels.ops import Batch, Buffer, ExpertWeights, Gating, Ops, Routing
from engine.layers.base import Allotment, Apply, Norm, absent
from engine.layers.sharding import Share, input_unit
from engine.weights import StoredTensor


@dataclass(frozen=True)
class GatedMlp:
    norm: Norm
    gate: StoredTensor
    up: StoredTensor
    down: StoredTensor
    residual_scale: float = 1.0

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return self.norm.weight, self.gate, self.up, self.down

    def shard(self, share: Share) -> "GatedMlp":
        part = share.cut(self.gate.shape[0], input_unit(self.down))
        gate, up = (each.rows(part.start, part.stop) for each in (self.gate, self.up))
        return replace(self, gate=gate, up=up, down=self.down.columns(part.start, part.stop))

    def load(self, ops: Ops, allotment: Allotment) -> Apply:
        if not self.gate.shape[0]:
            return absent(ops, allotment)
        norm = self.norm.load(ops, allotment.keeps_residual)
        gate, up, down = ops.matrix(self.gate), ops.matrix(self.up), ops.matrix(self.down)

        def apply(hidden: Buffer, batch: Batch) -> None:
            inner = ops.operand("inner", hidden.shape[0], self.gate.shape[0])
            ops.gated(norm(hidden), gate, up, inner)
            ops.linear(inner, [down], hidden, scale=self.residual_scale, accumulate=True)

        return apply


@dataclass(frozen=True)
class MixtureOfExperts:
    norm: Norm
    router: StoredTensor
    experts: ExpertWeights
    top_k: int
    normalise: bool
    residual_scale: float = 1.0

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        return self.norm.weight, self.router

    def shard(self, share: Share) -> "MixtureOfExperts":
        """Every rank routes. The placement deals out whole experts."""
        return self

    def load(self, ops: Ops, allotment: Allotment) -> Apply:
        norm = self.norm.load(ops, allotment.keeps_residual)
        router = [ops.matrix(self.router)]
        bank = ops.expert_bank(self.experts, self.top_k, allotment.experts)

        def apply(hidden: Buffer, batch: Batch) -> Routing:
            tokens = hidden.shape[0]
            logits = ops.buffer("router_logits", tokens, self.experts.count)
            routing = Routing(
                ops.buffer("routed_experts", tokens, self.top_k, "int32"),
                ops.buffer("routed_weights", tokens, self.top_k),
            )
            normed = norm(hidden)
            ops.linear(normed, router, logits)
            ops.route(logits, Gating(self.normalise), routing)
            ops.mix_experts(normed, bank, routing, self.residual_scale, hidden)
            return routing

        return apply
