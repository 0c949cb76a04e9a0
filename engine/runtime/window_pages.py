"""The KV of sliding layers, of which a card holds only the pages that steps have lately read."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from engine.kernels.ops import PAGE_TOKENS, Batch, Buffer, Ops, pages_for
from engine.layers.base import Apply
from engine.placement.plan import Plan
from engine.runtime.kept_rows import KeptRows
from engine.runtime.step import Span


class WindowPages(KeptRows):
    """Its buffers have fewer rows than there are pages. A page without a row waits in RAM.

    So any prefix can still be resumed, and nothing outside a stage knows of this. What it does
    follows from the calls alone, so all ranks copy in the same order.
    """

    def __init__(self, ops: Ops, window: int, rows: int, plan: Plan) -> None:
        super().__init__(ops)
        self.rows, self._window, self._pages = rows, window, plan.kv_pages
        shape = plan.step_sequences, plan.kv_pages
        self._table, self._uploaded = ops.host_array(shape, "int32"), ops.allocate(shape, "int32")
        self._has_uploader = False
        self._usable = rows
        self._row_of: OrderedDict[int, int] = OrderedDict()  # the least recently read first
        self._free = list(reversed(range(rows)))
        self._changed: set[int] = set()  # pages of which RAM has no true copy

    def serve(self, attend: Apply) -> Apply:
        """A sliding layer, on the table of these rows. Call it in the order of the layers."""
        uploads, self._has_uploader = not self._has_uploader, True

        def apply(hidden: Buffer, batch: Batch) -> None:
            if uploads:  # a step has at most a sequence for each token
                self._ops.upload(self._table[: len(hidden)], self._uploaded[: len(hidden)])
            attend(hidden, replace(batch, page_table=self._uploaded))

        return apply

    def place(self, spans: Sequence[Span]) -> None:
        """Give a row to each page that the step reads or writes."""
        reached = [self._reach(span) for span in spans]
        for span, indices in zip(spans, reached, strict=True):
            for index in indices:
                if span.pages[index] in self._row_of:
                    self._row_of.move_to_end(span.pages[index])
        for span, indices, entries in zip(spans, reached, self._table, strict=False):
            for index in indices:
                if (page := span.pages[index]) not in self._row_of:
                    self._bring(page, has_contents=index * PAGE_TOKENS < span.start)
                if index >= span.start // PAGE_TOKENS:
                    self._changed.add(page)
                entries[index] = self._row_of[page]

    def claim(self, extent: int) -> None:
        """Call it before `claim_kv`, which takes these buffers' rows past the extent too."""
        if min(extent, self.rows) == self._usable and max(self._row_of, default=-1) < extent:
            return
        self._usable = min(extent, self.rows)
        for page, row in list(self._row_of.items()):
            if page >= extent:
                self._changed.discard(page)
            if page >= extent or row >= self._usable:
                self._evict(page)
        taken = set(self._row_of.values())
        self._free = [row for row in reversed(range(self._usable)) if row not in taken]

    def copy(self, index: int, outward: bool) -> None:
        if outward and index in self._changed:
            super().copy(self._row_of[index], outward)
        elif outward:
            self.staged[:] = self._in_ram[index]
        else:
            self._in_ram[index] = self.staged
            self._changed.discard(index)
            if index in self._row_of:
                self._free.append(self._row_of.pop(index))

    @cached_property
    def _in_ram(self) -> np.ndarray:
        """It takes RAM only as pages come."""
        return np.zeros((self._pages, len(self.staged)), np.uint8)

    def _reach(self, span: Span) -> range:
        oldest = max(span.start - self._window + 1, 0)
        return range(oldest // PAGE_TOKENS, pages_for(span.start + len(span.tokens)))

    def _bring(self, page: int, has_contents: bool) -> None:
        row = self._free.pop() if self._free else self._evict(next(iter(self._row_of)))
        self._row_of[page] = row
        if has_contents:
            self.staged[:] = self._in_ram[page]
            super().copy(row, outward=False)

    def _evict(self, page: int) -> int:
        row = self._row_of.pop(page)
        if page in self._changed:
            self._changed.remove(page)
            super().copy(row, outward=True)
            self._in_ram[page] = self.staged
        return row
