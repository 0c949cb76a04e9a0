"""Grouped-query attention over paged keys and values."""

import math
from dataclasses import dataclass, replace

from engine.kernels.cache_mode import UNQUANTISED, CacheMode
from engine.kernels.ops import Batch, Buffer, Heads, Ops
from engine.layers.base import Allotment, Linear, LoadedAttention, Norm, absent
from engine.layers.indexer import NO_INDEXER, Indexer, SharedSelection
from engine.layers.sharding import Share, input_unit
from engine.weights import StoredTensor


@dataclass(frozen=True)
class JointNorms:
    """Of all queries together, and of all keys. They keep the heads on one rank."""

    query: Norm
    key: Norm
    place: float  # from 0 to 1: the rank whose share covers this point takes them


@dataclass(frozen=True)
class Attention:
    norm: Norm
    # These three have a bias each, or none has.
    query: Linear
    key: Linear
    value: Linear | None  # None if the keys serve as values too
    output: Linear
    head_size: int
    scale: float
    interleaved_rotation: bool
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    residual_scale: float = 1.0
    gate: StoredTensor | None = None  # shaped as the query's weight; its sigmoid scales the result
    joint_norms: JointNorms | None = None
    # These four are as in Heads.
    window: int = 0
    sinks: StoredTensor | None = None
    norms_values: bool = False
    rotary: range | None = None
    cache: CacheMode = UNQUANTISED
    indexer: Indexer | SharedSelection = NO_INDEXER

    @property
    def state_bytes(self) -> int:
        return self.indexer.state_bytes

    @property
    def heads(self) -> int:
        return self.query.weight.shape[0] // self.head_size

    @property
    def kv_heads(self) -> int:
        return self.key.weight.shape[0] // self.head_size

    @property
    def kv_bytes_per_token(self) -> int:
        each = self.cache.head_bytes(self.head_size, self.indexer.group)
        return self.kv_heads * each + self.indexer.kv_bytes_per_token

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return (self.query, self.key, self.value) if self.value else (self.query, self.key)

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        joint = (self.joint_norms.query, self.joint_norms.key) if self.joint_norms else ()
        norms = (n.weight for n in (self.norm, self.query_norm, self.key_norm, *joint) if n)
        linears, others = (*self.inputs, self.output), filter(None, (self.gate, self.sinks))
        own = (*norms, *others, *(tensor for linear in linears for tensor in linear.tensors()))
        return own + self.indexer.dense_tensors()

    def shard(self, share: Share) -> "Attention":
        """Ranks take whole groups of heads, or else share the one KV head."""
        width = self.heads * self.head_size
        group = width // self.kv_heads if self.kv_heads > 1 else self.head_size
        queries = share.cut(width, math.lcm(group, input_unit(self.output.weight)))
        if self.joint_norms:
            queries = range(width if share.covers(self.joint_norms.place) else 0)
        kv = range(queries.start // group * self.head_size, queries.stop // group * self.head_size)
        if self.kv_heads == 1:
            kv = range(self.head_size if queries else 0)
        heads = queries.start // self.head_size, queries.stop // self.head_size
        return replace(
            self,
            query=self.query.outputs(queries),
            key=self.key.outputs(kv),
            value=self.value.outputs(kv) if self.value else None,
            output=self.output.inputs(queries),
            gate=self.gate.rows(queries.start, queries.stop) if self.gate else None,
            sinks=self.sinks.rows(*heads) if self.sinks else None,
            indexer=self.indexer if queries else NO_INDEXER,
        )

    def load(self, ops: Ops, allotment: Allotment) -> LoadedAttention:
        if not self.heads:
            return LoadedAttention(absent(ops, allotment), None)
        norm = self.norm.load(ops, allotment.keeps_residual)
        input_weights = [ops.matrix(linear.weight) for linear in self.inputs]
        biases = [linear.bias for linear in self.inputs if linear.bias]
        input_bias = ops.vector(*biases) if biases else None
        output_weights = [ops.matrix(self.output.weight)]
        output_bias = ops.vector(self.output.bias) if self.output.bias else None
        gate = [ops.matrix(self.gate)] if self.gate else None
        joint = (self.joint_norms.query, self.joint_norms.key) if self.joint_norms else ()
        joint_weights = [ops.vector(each.weight) for each in joint]
        heads = Heads(
            self.heads,
            self.kv_heads,
            self.head_size,
            self.scale,
            self.interleaved_rotation,
            ops.vector(self.query_norm.weight) if self.query_norm else None,
            ops.vector(self.key_norm.weight) if self.key_norm else None,
            self.query_norm.eps if self.query_norm else 0.0,
            window=self.window,
            sinks=ops.vector(self.sinks) if self.sinks else None,
            norms_values=self.norms_values,
            keys_are_values=self.value is None,
            rotary=self.rotary,
            cache=self.cache,
            selected_group=self.indexer.group,
        )
        indexer = self.indexer.load(ops, allotment)
        kv = ops.kv_pages(allotment.kv_pages, heads)

        def apply(hidden: Buffer, batch: Batch) -> None:
            tokens = hidden.shape[0]
            qkv = ops.buffer("qkv", tokens, heads.row_width, "narrow")
            attended = ops.operand("attended", tokens, heads.queries * heads.size)
            normed = norm(hidden)
            indexer.select(normed, normed, batch)
            ops.linear(normed, input_weights, qkv, bias=input_bias)
            if joint:
                ops.norm_parts(qkv, joint_weights, joint[0].eps)
            ops.attention(qkv, heads, kv, batch, attended)
            if gate:
                gates = ops.buffer("gates", tokens, heads.queries * heads.size, "narrow")
                ops.linear(normed, gate, gates)
                ops.sigmoid_gate(gates, attended)
            ops.linear(
                attended,
                output_weights,
                hidden,
                bias=output_bias,
                scale=self.residual_scale,
                accumulate=True,
            )

        return LoadedAttention(apply, kv, parts=indexer.kept)
