"""DeepSeek's attention, in which all heads read one compressed row a token."""

import math
from dataclasses import dataclass, replace

from engine.kernels.cache_mode import UNQUANTISED, CacheMode
from engine.kernels.ops import Batch, Buffer, LatentHeads, Ops
from engine.layers.base import Allotment, LoadedAttention, Norm, absent
from engine.layers.indexer import NO_INDEXER, Indexer, SharedSelection
from engine.layers.sharding import Share, input_unit
from engine.weights import StoredTensor


@dataclass(frozen=True)
class QueryBottleneck:
    """A narrow, normed projection from which the queries are made."""

    weight: StoredTensor
    norm: Norm


@dataclass(frozen=True)
class LatentAttention:
    """Sizes are named as in LatentHeads, and follow from the tensors' shapes."""

    norm: Norm
    bottleneck: QueryBottleneck | None
    query: StoredTensor  # [heads * (plain + rotated), the bottleneck's width or else hidden]
    compress: StoredTensor  # [latent + rotated, hidden]
    latent_norm: Norm
    keys: StoredTensor  # [heads * latent, plain]
    values: StoredTensor  # [heads * value, latent]
    output: StoredTensor  # [hidden, heads * value]
    value_size: int
    scale: float
    interleaved_rotation: bool = True
    cache: CacheMode = UNQUANTISED
    indexer: Indexer | SharedSelection = NO_INDEXER

    @property
    def state_bytes(self) -> int:
        return self.indexer.state_bytes

    @property
    def heads(self) -> int:
        return self.values.shape[0] // self.value_size

    @property
    def latent_size(self) -> int:
        return self.values.shape[1]

    @property
    def plain_size(self) -> int:
        return self.keys.shape[1]

    @property
    def rotated_size(self) -> int:
        return self.compress.shape[0] - self.latent_size

    @property
    def bottleneck_size(self) -> int:
        return self.bottleneck.weight.shape[0] if self.bottleneck else 0

    @property
    def kv_bytes_per_token(self) -> int:
        own = self.cache.latent_bytes(self.latent_size, self.rotated_size)
        return own + self.indexer.kv_bytes_per_token if self.heads else 0

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        if not self.heads:
            return ()
        narrow = (self.bottleneck.weight, self.bottleneck.norm.weight) if self.bottleneck else ()
        matrices = self.query, self.compress, self.keys, self.values, self.output
        norms = self.norm.weight, self.latent_norm.weight
        return *norms, *narrow, *matrices, *self.indexer.dense_tensors()

    def shard(self, share: Share) -> "LatentAttention":
        """Ranks take whole heads. Each computes and keeps all the latents."""
        unit = math.lcm(self.value_size, input_unit(self.output)) // self.value_size
        heads = share.cut(self.heads, unit)

        def rows(matrix: StoredTensor, per_head: int) -> StoredTensor:
            return matrix.rows(heads.start * per_head, heads.stop * per_head)

        return replace(
            self,
            query=rows(self.query, self.plain_size + self.rotated_size),
            keys=rows(self.keys, self.latent_size),
            values=rows(self.values, self.value_size),
            output=self.output.columns(heads.start * self.value_size, heads.stop * self.value_size),
            indexer=self.indexer if heads else NO_INDEXER,
        )

    def load(self, ops: Ops, allotment: Allotment) -> LoadedAttention:
        if not self.heads:
            return LoadedAttention(absent(ops, allotment), None)
        norm = self.norm.load(ops, allotment.keeps_residual)
        bottleneck = self.bottleneck
        # One product gives [bottleneck | latent | rotated key].
        inputs = (bottleneck.weight, self.compress) if bottleneck else (self.compress,)
        input_weights = [ops.matrix(each) for each in inputs]
        bottleneck_norm = ops.vector(bottleneck.norm.weight) if bottleneck else None
        query, output = [ops.matrix(self.query)], [ops.matrix(self.output)]
        heads = LatentHeads(
            queries=self.heads,
            plain=self.plain_size,
            rotated=self.rotated_size,
            value=self.value_size,
            latent=self.latent_size,
            scale=self.scale,
            interleaved=self.interleaved_rotation,
            latent_norm=ops.vector(self.latent_norm.weight),
            eps=self.latent_norm.eps,
            keys=ops.matrix(self.keys),
            values=ops.matrix(self.values),
            cache=self.cache,
            selected_group=self.indexer.group,
        )
        indexer = self.indexer.load(ops, allotment)
        kv = ops.kv_pages(allotment.kv_pages, heads)
        latents_width = sum(each.shape[0] for each in inputs)

        def apply(hidden: Buffer, batch: Batch) -> None:
            tokens = hidden.shape[0]
            latents = ops.buffer("latents", tokens, latents_width, "narrow")
            queries = ops.buffer("queries", tokens, self.query.shape[0], "narrow")
            attended = ops.operand("attended", tokens, heads.queries * heads.value)
            x = normed = norm(hidden)
            ops.linear(x, input_weights, latents)
            if bottleneck:
                x = ops.operand("compressed", tokens, self.bottleneck_size)
                ops.rms_norm(latents, bottleneck_norm, bottleneck.norm.eps, x)
            indexer.select(normed, x, batch)
            ops.linear(x, query, queries)
            ops.latent_attention(queries, latents, heads, kv, batch, attended)
            ops.linear(attended, output, hidden, accumulate=True)

        return LoadedAttention(apply, kv, parts=indexer.kept)
