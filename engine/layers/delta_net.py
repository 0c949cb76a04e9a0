"""The gated delta net: in place of attention, each head keeps a matrix from keys to values."""

import math
from dataclasses import dataclass, replace

from engine.kernels.ops import Batch, Buffer, DeltaHeads, Ops
from engine.layers.base import Allotment, LoadedAttention, Norm, absent
from engine.layers.sharding import Share, input_unit
from engine.weights import StoredTensor


@dataclass(frozen=True)
class ColumnDecay:
    """Kimi's variant. Its gates and times are as wide as the values, and so have a low rank."""

    least: float
    narrow: tuple[StoredTensor, ...]  # [rank, hidden], for the gates and for the times
    wide: tuple[StoredTensor, ...]  # [heads * size, rank], the same


@dataclass(frozen=True)
class DeltaNet:
    """Names are as in DeltaHeads. A matrix has equally many rows for each head of its kind."""

    norm: Norm
    by_key: tuple[StoredTensor, ...]  # the projections to queries and keys
    by_value: tuple[StoredTensor, ...]  # to values, gates, writes and times, unless they come apart
    convolutions: tuple[StoredTensor, ...]  # [channels, taps] of queries, keys and values
    decay_rates: StoredTensor  # [heads, 1]
    decay_bias: StoredTensor  # [times, 1]
    output_norm: Norm
    output: StoredTensor
    tiled: bool
    sigmoid_gates: bool = False
    by_column: ColumnDecay | None = None

    kv_bytes_per_token = 0

    @property
    def head_size(self) -> int:
        return self.output_norm.weight.shape[0]

    @property
    def heads(self) -> int:
        return self.decay_rates.shape[0]

    @property
    def key_heads(self) -> int:
        return self.by_key[0].shape[0] // self.head_size

    @property
    def projected_size(self) -> int:
        return sum(each.shape[0] for each in self._inputs)

    @property
    def _inputs(self) -> tuple[StoredTensor, ...]:
        return *self.by_key, *self.by_value, *(self.by_column.narrow if self.by_column else ())

    @property
    def state_bytes(self) -> int:
        history = sum(rows * (taps - 1) for rows, taps in (c.shape for c in self.convolutions))
        return 4 * (history + self.heads * self.head_size**2)

    def dense_tensors(self) -> tuple[StoredTensor, ...]:
        vectors = self.norm.weight, self.output_norm.weight, self.decay_rates, self.decay_bias
        wide = self.by_column.wide if self.by_column else ()
        return *vectors, *self.convolutions, *self._inputs, *wide, self.output

    def shard(self, share: Share) -> "DeltaNet":
        """Ranks take whole key heads, with the value heads that use them."""
        keys = self.key_heads
        # In tiled order, a range of key heads has some value heads in each of several runs.
        runs = self.heads // keys if self.tiled else 1
        columns = self.output.shape[1] // runs // keys
        unit = math.lcm(columns, input_unit(self.output)) // columns
        own = share.cut(keys, keys if keys % unit else unit)
        if len(own) == keys:
            return self

        def rows(matrix: StoredTensor, runs: int = 1) -> StoredTensor:
            each = matrix.shape[0] // runs // keys
            if runs == 1 or not own:
                return matrix.rows(own.start * each, own.stop * each)
            return matrix.head_rows(runs, own.start * each, own.stop * each)

        query_taps, key_taps, value_taps = self.convolutions
        apart = self.by_column
        return replace(
            self,
            by_key=tuple(rows(each) for each in self.by_key),
            by_value=tuple(rows(each, runs) for each in self.by_value),
            convolutions=(rows(query_taps), rows(key_taps), rows(value_taps, runs)),
            decay_rates=rows(self.decay_rates, runs),
            decay_bias=rows(self.decay_bias, runs),
            output=self.output.head_columns(runs, own.start * columns, own.stop * columns),
            by_column=apart and replace(apart, wide=tuple(rows(each, runs) for each in apart.wide)),
        )

    def load(self, ops: Ops, allotment: Allotment) -> LoadedAttention:
        if not self.heads:
            return LoadedAttention(absent(ops, allotment), None)
        norm = self.norm.load(ops, allotment.keeps_residual)
        inputs = [ops.matrix(each) for each in self._inputs]
        wide = [ops.matrix(each) for each in self.by_column.wide] if self.by_column else []
        output = [ops.matrix(self.output)]
        by_tap = [each.head_rows_transposed(1, 0, each.shape[0]) for each in self.convolutions]
        taps = range(by_tap[0].shape[0])
        heads = DeltaHeads(
            keys=self.key_heads,
            values=self.heads,
            size=self.head_size,
            tiled=self.tiled,
            convolution=ops.vector(*(each.rows(tap, tap + 1) for tap in taps for each in by_tap)),
            decay_rates=ops.vector(self.decay_rates),
            decay_bias=ops.vector(self.decay_bias),
            norm=ops.vector(self.output_norm.weight),
            eps=self.output_norm.eps,
            sigmoid_gates=self.sigmoid_gates,
            least_decay=self.by_column.least if self.by_column else 0.0,
        )
        states = ops.allocate((allotment.state_slots, self.state_bytes // 4), "float32")
        width = self.projected_size
        rank = self.by_column.wide[0].shape[1] if self.by_column else 0

        def widen(projected: Buffer, which: int) -> Buffer:
            tokens = len(projected)
            narrow = ops.operand("compressed", tokens, rank)
            out = ops.buffer(("gates", "times")[which], tokens, heads.values * heads.size, "narrow")
            ops.residuals.take_columns(projected, width - (len(wide) - which) * rank, narrow)
            ops.linear(narrow, [wide[which]], out)
            return out

        def apply(hidden: Buffer, batch: Batch) -> None:
            tokens = hidden.shape[0]
            projected = ops.buffer("projected", tokens, width, "narrow")
            attended = ops.operand("attended", tokens, heads.values * heads.size)
            ops.linear(norm(hidden), inputs, projected)
            apart = [widen(projected, which) for which in range(len(wide))]
            ops.delta_rule(projected, heads, states, batch, attended, apart)
            ops.linear(attended, output, hidden, accumulate=True)

        return LoadedAttention(apply, None, states)
