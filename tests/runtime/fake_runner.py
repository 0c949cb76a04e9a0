"""A model whose logits depend on every token that its pages hold."""

import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from engine.formats import FORMATS
from engine.kernels.ops import NOT_FINITE, PAGE_TOKENS
from engine.layers.decoder import Decoder, Head
from engine.runtime.sampler import choose
from engine.runtime.step import Span, StateSlots
from engine.weights import StoredTensor

VOCABULARY = 16
_TABLE = StoredTensor("table", Path(__file__), 0, (VOCABULARY, 8), FORMATS["F32"])
BARE_DECODER = Decoder(_TABLE, None, (), Head(None, _TABLE), 64)


def logits_after(tokens):
    seed = zlib.crc32(np.asarray(tokens, np.int32).tobytes())
    return (np.sin(np.arange(1, VOCABULARY + 1) * (seed % 100_003)) * 2).astype(np.float32)


def _turned(slots):
    return StateSlots(slots.target, slots.source)


class FakeReplies:
    """A step runs only when it is finished, so that a change to its pages meanwhile shows."""

    def __init__(self, runner):
        self._runner = runner
        self.under_way, self.starts = None, 0

    def start(self, spans, draws):
        self.starts += 1
        self._begin([replace(span, pages=list(span.pages)) for span in spans], draws)

    def finish(self):
        (spans, draws), self.under_way = self.under_way, None
        rows = self._runner.step(spans)
        tokens = [
            choose(row, draw) if np.isfinite(row.max()) else NOT_FINITE
            for row, draw in zip(rows, draws, strict=True)
        ]
        if len(tokens) > len(spans):
            self._next = None
            return tokens
        self._next = [
            Span([token], span.start + 1, span.pages, 1, span.slots and _turned(span.slots))
            for span, token in zip(spans, tokens, strict=True)
        ]
        return tokens

    def go_on(self, draws):
        self._begin(self._next, draws)

    def _begin(self, spans, draws):
        assert not self.under_way
        assert all(len(span.tokens) == span.outputs for span in spans)
        self.under_way = spans, draws


class FakeRunner:
    """Its clock moves by `cost(tokens)` a step, and by `move_seconds` for a page."""

    page_bytes = 4 * PAGE_TOKENS
    state_bytes = 0
    drafter = None

    def __init__(
        self, plan, lends_pages=False, cost=lambda tokens: 1e-3, move_seconds=1e-5, samples=False
    ):
        self.replies = FakeReplies(self) if samples else None
        self.plan, self.lends_pages = plan, lends_pages
        self.cost, self.move_seconds = cost, move_seconds
        self.kv_extent = plan.kv_pages
        self.now = 0.0
        self.kv = np.full((plan.kv_pages, PAGE_TOKENS), -1, np.int32)
        self.steps = []  # the lengths of each step's spans

    def step(self, spans):
        assert 0 < len(spans) <= self.plan.step_sequences
        assert sum(len(span.tokens) for span in spans) <= self.plan.step_tokens
        assert sum(span.outputs for span in spans) <= self.plan.step_outputs
        self._enter(self.cost(sum(len(span.tokens) for span in spans)))
        self.steps.append([len(span.tokens) for span in spans])
        for span in spans:
            assert span.outputs <= len(span.tokens) > 0
            assert max(span.pages) < self.kv_extent
            for index, token in enumerate(span.tokens, span.start):
                self.kv[span.pages[index // PAGE_TOKENS], index % PAGE_TOKENS] = token
        rows = []
        for span in spans:
            held, stop = self.kv[list(span.pages)].ravel(), span.start + len(span.tokens)
            rows += [logits_after(held[: end + 1]) for end in range(stop - span.outputs, stop)]
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)

    def read_page(self, page):
        self._enter(self.move_seconds)
        return self.kv[: self.kv_extent][page].copy().view(np.uint8)

    def write_page(self, page, contents):
        self._enter(self.move_seconds)
        self.kv[: self.kv_extent][page] = contents.view(np.int32)

    def expert_counts(self):
        self._enter(0)

    def _enter(self, seconds):
        assert not (self.replies and self.replies.under_way)
        self.now += seconds
        if self.lends_pages:
            self.kv[self.kv_extent :] = -2

    @property
    def processed(self):
        return sum(map(sum, self.steps))
