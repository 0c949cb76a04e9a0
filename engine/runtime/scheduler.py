"""Runs many requests through one model, a ragged step at a time."""

import time
from collections import deque
from dataclasses import replace

import numpy as np

from engine.errors import EngineError
from engine.kernels.ops import PAGE_TOKENS, pages_for
from engine.placement.plan import Plan
from engine.runtime.pages import PageAllocator
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.requests import (
    Constraint,
    Event,
    Finished,
    FinishReason,
    Prefilled,
    Request,
    Sampled,
)
from engine.runtime.sampler import Sampler, score
from engine.runtime.statistics import RateMeter, Statistics, Totals
from engine.runtime.step import Span, StepRunner


class _Sequence:
    def __init__(self, key: int, request: Request) -> None:
        self.key = key
        self.request = request
        self.sampler = Sampler(request.sampling, request.prompt)
        self.constraint: Constraint | None = None
        self.added = time.perf_counter()
        self.tokens = list(request.prompt)
        self.pages: list[int] = []
        self.computed = 0  # tokens whose KV is in the pages
        self.cached: int | None = None  # how many of those it first started with
        # The first position whose logits are still wanted.
        self.next_output = len(self.tokens) - 1 if request.prompt_logprobs is None else 0

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed


class Scheduler:
    """First come, first served.

    A request starts once its prompt fits, and takes further pages as it grows. When none is left,
    the youngest request goes back to waiting, so the oldest can always use the whole context.
    """

    def __init__(self, runner: StepRunner, plan: Plan) -> None:
        self._runner = runner
        self._plan = plan
        self._most_running = min(plan.step_sequences, plan.step_outputs, plan.step_tokens)
        self._allocator = PageAllocator(plan.kv_pages)
        self._cache = PrefixCache(self._allocator)
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []  # the oldest first
        # The first in line did not fit, and will not until another request leaves.
        self._full = False
        self._events: list[tuple[int, Event]] = []
        self._totals = Totals()
        self._prompt_rate, self._reply_rate = RateMeter(), RateMeter()
        self.vocabulary: object = None

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def add(self, key: int, request: Request) -> None:
        request.check_fits(self._plan.context)
        self._waiting.append(_Sequence(key, request))

    def cancel(self, key: int) -> None:
        """Nothing more is reported for the request. It may have finished already."""
        self._waiting = deque(sequence for sequence in self._waiting if sequence.key != key)
        self._full = False
        for sequence in self._running:
            if sequence.key == key:
                self._stop(sequence)
                break

    def statistics(self) -> Statistics:
        used = len({page for sequence in self._running for page in sequence.pages})
        return Statistics(
            len(self._running),
            len(self._waiting),
            self._allocator.count * PAGE_TOKENS,
            used * PAGE_TOKENS,
            (self._allocator.count - self._allocator.free - used) * PAGE_TOKENS,
            prompt_rate=self._prompt_rate.rate * self.busy,
            reply_rate=self._reply_rate.rate * self.busy,
            totals=replace(self._totals),
        )

    def admit(self) -> list[tuple[int, Event]]:
        self._grow_running()
        while self._waiting and not self._full and len(self._running) < self._most_running:
            self._admit()
        events, self._events = self._events, []
        return events

    def step(self) -> list[tuple[int, Event]]:
        """Call it while `busy`. It returns what happened, with each request's key."""
        self._events = self.admit()
        began, generated = time.perf_counter(), self._totals.generated_tokens
        batch = self._schedule()
        logits = self._runner.step([span for _, span in batch])
        self._post_process(batch, logits)
        seconds = time.perf_counter() - began
        read = sum(len(span.tokens) for _, span in batch if len(span.tokens) > 1)
        self._prompt_rate.note(seconds, read)
        self._reply_rate.note(seconds, self._totals.generated_tokens - generated)
        events, self._events = self._events, []
        return events

    def _schedule(self) -> list[tuple[_Sequence, Span]]:
        batch = []
        tokens_left, outputs_left = self._plan.step_tokens, self._plan.step_outputs
        # Replies go first, so that a long prompt slows them but does not stall them.
        for sequence in sorted(self._running, key=lambda sequence: sequence.pending > 1):
            start, first_output = sequence.computed, sequence.next_output
            stop = min(len(sequence.tokens), start + tokens_left, first_output + outputs_left)
            if stop > start:
                outputs = max(0, stop - first_output)
                span = Span(sequence.tokens[start:stop], start, sequence.pages, outputs)
                batch.append((sequence, span))
                tokens_left -= stop - start
                outputs_left -= outputs
        return batch

    def _grow_running(self) -> None:
        # Preemption pops from the end of the list, which this loop then does not reach.
        for sequence in self._running:
            if len(sequence.pages) < pages_for(len(sequence.tokens)):
                while not self._cache.make_room(1):
                    if self._preempt_youngest() is sequence:
                        return
                sequence.pages.append(self._allocator.take())

    def _preempt_youngest(self) -> _Sequence:
        sequence = self._running[-1]
        self._stop(sequence)
        self._waiting.appendleft(sequence)
        self._full = True
        return sequence

    def _admit(self) -> None:
        sequence = self._waiting[0]
        reusable = sequence.next_output if sequence.request.reuse_prefix else 0
        match = self._cache.find(sequence.tokens[:reusable])
        needed = pages_for(len(sequence.tokens)) - len(match.pages)
        held = set(match.pages).union(*(other.pages for other in self._running))
        if needed > self._allocator.count - len(held):
            self._full = True
            return
        self._cache.claim(match)
        self._cache.make_room(needed)
        sequence.pages = match.pages + [self._allocator.take() for _ in range(needed)]
        sequence.computed = match.length
        if sequence.cached is None:
            sequence.cached = match.length
            self._events.append((sequence.key, Prefilled(match.length, match.length, [])))
            self._totals += Totals(1, len(sequence.tokens), match.length)
        self._running.append(self._waiting.popleft())

    def _post_process(self, batch: list[tuple[_Sequence, Span]], logits: np.ndarray) -> None:
        row = 0
        for sequence, span in batch:
            sequence.computed += len(span.tokens)
            try:
                finished = self._advance(sequence, logits[row : row + span.outputs])
            except EngineError as error:
                finished = Finished("error", str(error))
            row += span.outputs
            if finished:
                self._events.append((sequence.key, finished))
                self._stop(sequence)
                if finished.error:
                    self._cache.clear()  # the fault may lie in KV that others would reuse

    def _advance(self, sequence: _Sequence, rows: np.ndarray) -> Finished | None:
        request, first = sequence.request, sequence.next_output
        sequence.next_output += len(rows)
        if first < len(request.prompt):
            following = request.prompt[first + 1 : first + 1 + len(rows)]
            scores = [
                score(row, token, request.prompt_logprobs or 0)
                for row, token in zip(rows, following, strict=False)
            ]
            report = Prefilled(sequence.computed, sequence.cached or 0, scores)
            self._events.append((sequence.key, report))
        if sequence.pending:
            return None
        if request.max_tokens == 0:
            return Finished("max_tokens")

        allowed = rows[-1]
        if request.grammar:
            sequence.constraint = sequence.constraint or request.grammar.start(self.vocabulary)
            sequence.constraint.mask(allowed := allowed.copy())
        token = sequence.sampler.sample(allowed)
        if sequence.constraint:
            sequence.constraint.accept(token)
        self._totals.generated_tokens += 1
        logprob = None if request.logprobs is None else score(rows[-1], token, request.logprobs)
        sequence.tokens.append(token)
        seconds = time.perf_counter() - sequence.added
        self._events.append((sequence.key, Sampled(token, logprob, seconds)))
        reason = self._finish_reason(sequence)
        return Finished(reason) if reason else None

    def _finish_reason(self, sequence: _Sequence) -> FinishReason | None:
        request, tokens = sequence.request, sequence.tokens
        if tokens[-1] in request.end_tokens:
            return "end"
        if len(tokens) - len(request.prompt) == request.max_tokens:
            return "max_tokens"
        return "context" if len(tokens) >= self._plan.context else None

    def _stop(self, sequence: _Sequence) -> None:
        self._running.remove(sequence)
        self._cache.keep(sequence.tokens[: sequence.computed], sequence.pages)
        sequence.pages, sequence.computed = [], 0
        self._full = False
