"""All that changes from one step to the next, as data at fixed addresses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from engine.kernels.cpu import CpuOps
from engine.kernels.ops import PAGE_TOKENS, Batch, Buffer, Ops
from engine.layers.decoder import Decoder
from engine.placement.plan import Plan
from engine.runtime.image_inputs import image_rows
from engine.runtime.images import positions
from engine.runtime.lookups import Lookups
from engine.runtime.rotations import Rotations
from engine.runtime.state_passes import StatePasses
from engine.runtime.step import Span
from engine.runtime.window_pages import WindowPages


def embedder(cpu: CpuOps, decoder: Decoder) -> Callable[[np.ndarray, np.ndarray], None]:
    """Return embed(tokens, out), which writes a token's embedding to each stream of its row."""
    read, size = cpu.row_reader(decoder.embedding, decoder.embedding_scale), decoder.hidden_size
    return lambda tokens, out: read(tokens.repeat(out.shape[1] // size), out.reshape(-1, size))


@dataclass(frozen=True)
class StepShape:
    tokens: int
    outputs: int
    rows: Sequence[range]  # of each span
    lengths: Sequence[int]  # of each span's sequence, after the step
    images: Sequence[slice] = ()  # the rows of each

    @staticmethod
    def of(spans: Sequence[Span], plan: Plan) -> "StepShape":
        rows, tokens, outputs = [], 0, 0
        for span in spans:
            count = len(span.tokens)
            room = len(span.pages) * PAGE_TOKENS - span.start
            if not (0 < count <= room and 0 <= span.outputs <= count):
                raise ValueError("a span needs tokens, pages for them, and no more outputs")
            rows.append(range(tokens, tokens + count))
            tokens += count
            outputs += span.outputs
        if not (
            0 < len(spans) <= plan.step_sequences
            and tokens <= plan.step_tokens
            and outputs <= plan.step_outputs
        ):
            raise ValueError("the step is empty, or larger than the plan allows")
        lengths = [span.start + len(span.tokens) for span in spans]
        return StepShape(tokens, outputs, rows, lengths, image_rows(spans, rows))


class StepInputs:
    """Filled in RAM before a step, and uploaded as part of it."""

    def __init__(
        self, ops: Ops, decoder: Decoder, plan: Plan, hidden_shape: tuple[int, int] | None = None
    ) -> None:
        self._ops = ops
        self._plan = plan
        self._rotations = Rotations(decoder.rotary, min(plan.step_tokens, plan.context))
        self._axes = decoder.vision.axes if decoder.vision else ()
        self._lags: list[int] = []  # of each sequence
        self.lookups = Lookups(ops, plan.step_tokens)
        self._residual_size = decoder.residual_size
        shape = hidden_shape or (plan.step_tokens, decoder.residual_size)
        self.hidden = ops.host_array(shape, "float32")
        rotated = 2 * len(decoder.rotary.frequencies)
        self._rotation = ops.host_array((plan.step_tokens, rotated), "float32")
        # One array, for one copy: indices, sequences and output rows, then the page table.
        self._column = -(-plan.step_tokens // 4) * 4  # so that each starts on 16 bytes
        size = 3 * self._column + plan.step_sequences * plan.kv_pages
        self._tables = ops.host_array((size,), "int32")
        self._uploaded_tables = ops.allocate((size,), "int32")
        self._index, self._sequence, self._output_rows, self._page_table = self._split(self._tables)
        self._passes = StatePasses(ops, plan) if decoder.state_bytes else None
        self.windows: WindowPages | None = None
        self._selected_groups = decoder.selected_groups

    def describe(self, spans: Sequence[Span], shape: StepShape) -> None:
        outputs: list[int] = []
        self._lags = [span.lag for span in spans]
        for number, (span, rows) in enumerate(zip(spans, shape.rows, strict=True)):
            stop = span.start + len(rows)
            self._index[rows.start : rows.stop] = np.arange(span.start, stop)
            self._rotation[rows.start : rows.stop] = self._rotation_of(span, stop)
            self._sequence[rows.start : rows.stop] = number
            self._page_table[number, : len(span.pages)] = span.pages
            outputs += rows[len(rows) - span.outputs :]
        self._output_rows[: shape.outputs] = outputs
        self.lookups.describe(spans)
        if self._passes:
            self._passes.describe(spans, shape.rows)
        if self.windows:
            self.windows.place(spans)

    def advance(self, sequences: int) -> None:
        """After a step with one token of each, describe the step for their next ones."""
        for row, index in enumerate(self._index[:sequences].tolist()):
            self._index[row] = index + 1
            position = index + 1 - self._lags[row]
            self._rotation[row] = self._rotations.between(position, position + 1)
        if self._passes:
            self._passes.advance(sequences)

    def embed_image(self, shape: StepShape, rows: slice, features: np.ndarray) -> None:
        """In place of those tokens' own embeddings."""
        self.hidden[rows] = features

    def upload(self, shape: StepShape) -> tuple[Buffer, Batch]:
        ops, tokens = self._ops, shape.tokens
        hidden = ops.buffer("hidden", tokens, self._residual_size)
        rotation = ops.buffer("rotation", tokens, self._rotation.shape[1])
        # A recorded step serves any number of sequences, up to one a token.
        used = 3 * self._column + min(tokens, self._plan.step_sequences) * self._plan.kv_pages
        self._upload_hidden(shape, hidden)
        ops.upload(self._rotation[:tokens], rotation)
        ops.upload(self._tables[:used], self._uploaded_tables[:used])
        index, sequence, _, page_table = self._split(self._uploaded_tables)
        tables = index[:tokens], sequence[:tokens], page_table
        passes = self._passes.upload(tokens) if self._passes else None
        kept = self._selected_groups
        selected = ops.buffer("selected", tokens, kept, "int32") if kept else None
        return hidden, Batch(*tables, rotation, shape.rows, shape.lengths, passes, selected)

    def output_rows(self, shape: StepShape) -> Buffer:
        return self._split(self._uploaded_tables)[2][: shape.outputs]

    def _rotation_of(self, span: Span, stop: int) -> np.ndarray:
        if span.grids:
            return self._rotations.at(positions(span.start, stop, span.lag, span.grids), self._axes)
        return self._rotations.between(span.start - span.lag, stop - span.lag)

    def _upload_hidden(self, shape: StepShape, out: Buffer) -> None:
        self._ops.upload(self.hidden[: len(out)], out)

    def _split(self, tables: Buffer) -> tuple[Buffer, Buffer, Buffer, Buffer]:
        n = self._column
        page_table = tables[3 * n :].reshape(self._plan.step_sequences, self._plan.kv_pages)
        return tables[:n], tables[n : 2 * n], tables[2 * n : 3 * n], page_table
