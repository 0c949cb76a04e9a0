"""DeepSeek V4's attention: to a window of recent tokens, and to one key for each earlier group."""

import math
from dataclasses import dataclass, replace

from engine.kernels.ops import Batch, Buffer, CompressedHeads, Ops
from engine.layers.base import Allotment, LoadedAttention, Norm, absent
from engine.layers.indexer import NO_INDEXER, Indexer, SharedSelection
from engine.layers.latent_attention import QueryBottleneck
from engine.layers.pooled_keys import PooledKeys
from engine.layers.sharding import Share, input_unit
from engine.weights import StoredTensor


@dataclass(frozen=True)
class CompressedAttention:
    """The terms are those of CompressedHeads. Each group of heads has a narrow output first."""

    norm: Norm
    bottleneck: QueryBottleneck
    query: StoredTensor  # [heads * size, the bottleneck's width]
    row: StoredTensor  # [size, hidden]
    row_norm: Norm
    sinks: StoredTensor
    group_outputs: StoredTensor  # [groups * the narrow width, a group's heads * size]
    output: StoredTensor  # [hidden, groups * the narrow width]
    window: int
    rotary: range
    keys: PooledKeys | None = None
    indexer: Indexer | SharedSelection = NO_INDEXER

    @property
    def head_size(self) -> int:
        return self.row.shape[0]

    @property
    def heads(self) -> int:
        return self.query.shape[0] // self.head_size

    @property
    def groups(self) -> int:
        return self.query.shape[0] // self.group_outputs.shape[1]

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(part.kv_bytes_per_token for part in (self.keys, self.indexer) if part)

    @property
    def state_bytes(self) -> int:
        return self._window_bytes + sum(
            part.state_bytes for part in (self.keys, self.indexer) if part
        )

    @property
    def _window_bytes(self) -> int:
        return 2 * (self.window - 1) * self.head_size if self.heads else 0

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        if not self.heads:
            return ()
        norms = self.norm.weight, self.bottleneck.norm.weight, self.row_norm.weight, self.sinks
        matrices = self.bottleneck.weight, self.query, self.row, self.group_outputs, self.output
        keys = self.keys.dense_tensors() if self.keys else ()
        return *norms, *matrices, *keys, *self.indexer.dense_tensors()

    def shard(self, share: Share) -> "CompressedAttention":
        """Ranks take whole groups of heads. Each computes and keeps all the rows and keys."""
        if not self.heads:
            return self
        narrow = self.output.shape[1] // self.groups
        groups = share.cut(self.groups, math.lcm(narrow, input_unit(self.output)) // narrow)

        def rows(tensor: StoredTensor) -> StoredTensor:
            each = tensor.shape[0] // self.groups
            return tensor.rows(groups.start * each, groups.stop * each)

        return replace(
            self,
            query=rows(self.query),
            sinks=rows(self.sinks),
            group_outputs=rows(self.group_outputs),
            output=self.output.columns(groups.start * narrow, groups.stop * narrow),
            keys=self.keys if groups else None,
            indexer=self.indexer if groups else NO_INDEXER,
        )

    def load(self, ops: Ops, allotment: Allotment) -> LoadedAttention:
        if not self.heads:
            return LoadedAttention(absent(ops, allotment), None)
        norm, bottleneck = self.norm.load(ops, allotment.keeps_residual), self.bottleneck
        narrow, bottleneck_norm = bottleneck.weight.shape[0], ops.vector(bottleneck.norm.weight)
        # One product gives [bottleneck | row].
        inputs = [ops.matrix(bottleneck.weight), ops.matrix(self.row)]
        query, output = [ops.matrix(self.query)], [ops.matrix(self.output)]
        group_outputs = ops.matrix(self.group_outputs)
        keys = self.keys.load(ops, allotment) if self.keys else None
        indexer = self.indexer.load(ops, allotment)
        heads = CompressedHeads(
            queries=self.heads,
            size=self.head_size,
            window=self.window,
            scale=self.head_size**-0.5,
            row_norm=ops.vector(self.row_norm.weight),
            eps=self.row_norm.eps,
            sinks=ops.vector(self.sinks),
            rotary=self.rotary,
            keys=keys.pooling if keys else None,
            selects=self.indexer.kept > 0,
        )
        window = ops.allocate((allotment.state_slots, self._window_bytes // 4), "float32")
        pages = keys.kept.kv if keys else None

        def apply(hidden: Buffer, batch: Batch) -> None:
            tokens, width = hidden.shape[0], self.query.shape[0]
            rows = ops.buffer("latents", tokens, narrow + heads.size, "narrow")
            compressed = ops.operand("compressed", tokens, narrow)
            queries = ops.buffer("queries", tokens, width, "narrow")
            attended = ops.operand("attended", tokens, width)
            narrowed = ops.operand("narrowed", tokens, self.output.shape[1])
            normed = norm(hidden)
            ops.linear(normed, inputs, rows)
            ops.rms_norm(rows, bottleneck_norm, bottleneck.norm.eps, compressed)
            if keys:
                keys.store(normed, batch)
            indexer.select(normed, compressed, batch)
            ops.linear(compressed, query, queries)
            ops.compressed_attention(queries, rows, heads, window, pages, batch, attended)
            ops.linear_by_group(attended, group_outputs, self.groups, narrowed)
            ops.linear(narrowed, output, hidden, accumulate=True)

        parts = (keys.kept, *indexer.kept) if keys else ()
        return LoadedAttention(apply, None, window, parts)
