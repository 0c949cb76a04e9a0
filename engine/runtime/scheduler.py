"""Runs many requests through one model, a ragged step at a time."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from engine.errors import EngineError
from engine.kernels.ops import PAGE_TOKENS
from engine.placement.plan import Plan
from engine.runtime.batching import Batcher
from engine.runtime.generation import Generation
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.prefix_tree import FULL_PAGE
from engine.runtime.requests import Event, Finished, Prefilled, Request, Sampled
from engine.runtime.sampler import NonFiniteLogitsError
from engine.runtime.statistics import RateMeter, Statistics, Totals
from engine.runtime.step import Span, StepRunner

# Pages come back from RAM or disk for this long between two steps.
RESTORE_SECONDS = 0.1
# The cache's upkeep may take this share of the time that steps take.
UPKEEP_SHARE = 0.02


class Scheduler:
    """First come, first served.

    A request starts once its prompt fits, and takes further pages as it grows. When none is left,
    the youngest request goes back to waiting, so the oldest can always use the whole context.
    """

    def __init__(
        self,
        runner: StepRunner,
        plan: Plan,
        cache: PrefixCache | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.cache = cache or PrefixCache(runner, plan.kv_pages)
        self.vocabulary: object = None  # for grammars
        self._runner = runner
        self._plan = plan
        self._clock = clock
        self._most_running = min(plan.step_sequences, plan.step_outputs, plan.step_tokens)
        self._batcher = Batcher(plan)
        self._compilers = ThreadPoolExecutor(2)
        # Both have the oldest first.
        self._waiting: list[Generation] = []
        self._running: list[Generation] = []
        # The first in line did not fit, and will not until another request leaves.
        self._full = False
        self._upkeep_seconds = 0.0
        self._events: list[tuple[int, Event]] = []
        self._totals = Totals()
        self._prompt_rate, self._reply_rate = RateMeter(), RateMeter()

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    def add(self, key: int, request: Request) -> None:
        request.check_fits(self._plan.context)
        if not self.busy:
            self._prompt_rate, self._reply_rate = RateMeter(), RateMeter()
            self._upkeep_seconds = 0.0
        grammar = request.grammar
        constraint = self._compilers.submit(grammar.start, self.vocabulary) if grammar else None
        self._waiting.append(Generation(key, request, self._plan.context, constraint))

    def cancel(self, key: int) -> None:
        """Nothing more is reported for the request. It may have finished already."""
        for each in (*self._running, *self._waiting):
            if each.key == key:
                self._remove(each)

    def cancel_all(self) -> None:
        for each in (*self._running, *self._waiting):
            self._remove(each)

    def step(self) -> list[tuple[int, Event]]:
        """Call it while `busy`. It returns what happened, with each request's key.

        If requests have just started, it returns with that news before it runs the model.
        """
        self._grow_running()
        self._admit()
        self._restore()
        ready = [each for each in self._running if each.lease.wanted is None]
        if ready and not self._events:
            self._run(self._batcher.divide(ready))
        elif not self._running:
            compiling = [each.constraint for each in self._waiting if each.constraint]
            wait(compiling, RESTORE_SECONDS, FIRST_COMPLETED)
        events, self._events = self._events, []
        return events

    def statistics(self) -> Statistics:
        reading = any(each.lease.length < len(each.request.prompt) for each in self._running)
        experts = self._runner.expert_counts()
        return Statistics(
            running=len(self._running),
            waiting=len(self._waiting),
            kv_tokens=self._plan.kv_pages * PAGE_TOKENS,
            kv_used_tokens=self.cache.leased_pages * PAGE_TOKENS,
            kv_cached_tokens=self.cache.idle_pages * PAGE_TOKENS,
            ram_cache_bytes=self.cache.ram_bytes,
            disk_cache_bytes=self.cache.disk_bytes,
            prompt_rate=self._prompt_rate.rate * reading,
            reply_rate=self._reply_rate.rate * self.busy,
            expert_hit_rate=experts.hits / experts.uses if experts and experts.uses else None,
            experts=experts,
            totals=replace(self._totals),
        )

    # Who runs

    def _grow_running(self) -> None:
        # Preemption pops from the end of the list, which this loop then does not reach.
        for each in self._running:
            while not self.cache.grow(each.lease, len(each.tokens)):
                youngest = self._running[-1]
                self._remove(youngest)
                self._waiting.insert(0, youngest)
                self._totals.preemptions += 1
                self._full = True
                if youngest is each:
                    return

    def _admit(self) -> None:
        if self._full or not self._waiting or len(self._running) == self._most_running:
            return
        coming = [prefix for each in self._running if (prefix := _up_to_next_page(each))]
        for each in list(self._waiting):
            if not self._has_grammar_ready(each) or _would_repeat(each, coming):
                continue
            lease = self.cache.lease(len(each.tokens), each.wanted())
            if lease is None:
                self._full = True
                return
            each.lease = lease
            self._waiting.remove(each)
            self._running.append(each)
            if len(self._running) == self._most_running:
                return
            coming += filter(None, [_up_to_next_page(each)])

    def _has_grammar_ready(self, each: Generation) -> bool:
        if each.constraint is None or not each.constraint.done():
            return each.constraint is None
        if error := each.constraint.exception():
            self._events.append((each.key, Finished("error", str(error))))
            self._remove(each)
        return error is None

    def _restore(self) -> None:
        restoring = [each for each in self._running if each.lease.wanted is not None]
        deadline = self._clock() + RESTORE_SECONDS
        for each in sorted(restoring, key=lambda each: each.pending):
            while each.lease.wanted is not None:
                self.cache.restore(each.lease)
                if each.lease.wanted is not None and self._clock() > deadline:
                    return
            if each.cached is None:
                each.cached = cached = each.lease.length
                self._events.append((each.key, Prefilled(cached, cached, [])))
                self._totals += Totals(1, len(each.tokens), cached)

    def _remove(self, each: Generation, sound: bool = True) -> None:
        self._full = False
        if each in self._waiting:
            self._waiting.remove(each)
            if each.constraint:
                each.constraint.cancel()
            return
        self._running.remove(each)
        if sound:
            self.cache.release(each.lease, each.tokens)
        else:
            self.cache.condemn(each.lease)

    # A step

    def _run(self, shares: dict[Generation, int]) -> None:
        began, spans = self._clock(), []
        self._keep_up()
        for each, tokens in shares.items():
            start, stop = each.lease.length, each.lease.length + tokens
            self.cache.provide(each.lease, stop)
            outputs = max(0, stop - each.next_output)
            spans.append(Span(each.tokens[start:stop], start, each.lease.pages, outputs))
        provided = self._clock()
        logits = self._runner.step(spans)
        seconds = self._clock() - provided
        self._batcher.note(shares, seconds)
        self._upkeep_seconds = min(self._upkeep_seconds, 0) + UPKEEP_SHARE * seconds

        row = read = 0
        for each, span in zip(shares, spans, strict=True):
            read += len(span.tokens) if span.start < len(each.request.prompt) else 0
            self.cache.advance(each.lease, each.tokens, span.start + len(span.tokens))
            self._deliver(each, logits[row : row + span.outputs])
            row += span.outputs

        generated = sum(isinstance(event, Sampled) for _, event in self._events)
        self._totals.generated_tokens += generated
        seconds = self._clock() - began
        if read:
            self._prompt_rate.note(seconds, read)
        self._reply_rate.note(seconds, generated)

    def _deliver(self, each: Generation, rows: np.ndarray) -> None:
        try:
            for event in each.advance(rows):
                self._events.append((each.key, event))
                if isinstance(event, Finished):
                    self._remove(each)
        except EngineError as error:
            self._events.append((each.key, Finished("error", str(error))))
            self._remove(each, sound=not isinstance(error, NonFiniteLogitsError))

    def _keep_up(self) -> None:
        while self._upkeep_seconds > 0:
            began = self._clock()
            if not (self.cache.save_one() or self.cache.lower_extent()):
                return
            self._upkeep_seconds -= self._clock() - began


def _up_to_next_page(each: Generation) -> bytes | None:
    """A running request's prompt, through the next whole page that it will add to the cache."""
    end = (len(each.lease.nodes) + 1) * FULL_PAGE
    return each.packed_prompt[:end] if each.reusable and end <= len(each.packed_prompt) else None


def _would_repeat(each: Generation, coming: list[bytes]) -> bool:
    """Whether it would read a page that another is about to, and so had better wait for that."""
    usable = each.reusable // PAGE_TOKENS * FULL_PAGE
    return any(len(prefix) <= usable and each.packed_prompt.startswith(prefix) for prefix in coming)
