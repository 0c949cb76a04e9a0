"""Runs many requests through one model, a ragged step at a time."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import replace

from engine.errors import EngineError
from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP
from engine.placement.plan import Plan
from engine.runtime.batching import Batcher
from engine.runtime.generation import Generation
from engine.runtime.images import ImageLayout
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.prefix_tree import FULL_PAGE
from engine.runtime.requests import Event, Finished, Prefilled, Request, Sampled
from engine.runtime.sampler import NonFiniteLogitsError
from engine.runtime.speculation.drafter import Drafter
from engine.runtime.speculation.speculator import Speculator
from engine.runtime.statistics import RateMeter, Statistics, Totals
from engine.runtime.step import Span, StepRunner, tokens_before
from engine.runtime.streak import Streak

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
        drafter: Drafter | None = None,
    ) -> None:
        self.cache = cache or PrefixCache(runner, plan.kv_pages)
        self.vocabulary: object = None  # for grammars
        self._runner = runner
        self._plan = plan
        self._clock = clock
        self._most_running = min(plan.step_sequences, plan.step_outputs, plan.step_tokens)
        self._batcher = Batcher(plan)
        self._speculator = Speculator(plan, self.cache, drafter, clock)
        self._compilers = ThreadPoolExecutor(2)
        # Both have the oldest first.
        self._waiting: list[Generation] = []
        self._running: list[Generation] = []
        # The first in line did not fit, and will not until another request leaves.
        self._full = False
        self._upkeep_seconds = 0.0
        self._events: list[tuple[int, Event]] = []
        self._streak: Streak | None = None
        # When the work for the step under way began, and when the model's part of it did.
        self._began = self._timed = 0.0
        self._experts = runner.expert_counts()  # as they were when no step was under way
        self._totals = Totals()
        self._prompt_rate, self._reply_rate = RateMeter(), RateMeter()

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting or self._events)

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
        self._end_streak()
        self._events = [event for event in self._events if event[0] != key]
        for each in (*self._running, *self._waiting):
            if each.key == key:
                self._remove(each)

    def cancel_all(self) -> None:
        self._end_streak()
        self._events = []
        for each in (*self._running, *self._waiting):
            self._remove(each)

    def step(self) -> list[tuple[int, Event]]:
        """Call it while `busy`. It returns what happened, with each request's key.

        If requests have just started, it returns with that news before it runs the model.
        It may also return while a GPU is ending a step, so that the caller's work costs nothing.
        """
        if self._streak:
            alone = len(self._streak.replies) == len(self._running)
            self._take_tokens(self._streak, go_on=alone and not self._may_admit)
        else:
            self._schedule()
        events, self._events = self._events, []
        return events

    def statistics(self) -> Statistics:
        reading = any(each.lease.length < len(each.request.prompt) for each in self._running)
        experts = self._experts if self._streak else self._runner.expert_counts()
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

    def _schedule(self) -> None:
        self._speculator.catch_up()
        self._grow_running()
        self._admit()
        self._restore()
        ready = [each for each in self._running if each.lease.wanted is None]
        if ready and not self._events:
            self._run(self._batcher.divide(ready))
        elif not self._running:
            compiling = [each.constraint for each in self._waiting if each.constraint]
            wait(compiling, RESTORE_SECONDS, FIRST_COMPLETED)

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

    @property
    def _may_admit(self) -> bool:
        return bool(self._waiting) and not self._full and len(self._running) < self._most_running

    def _admit(self) -> None:
        if not self._may_admit:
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
            if each.lease.is_stranded:
                each.most_reused = each.lease.length
                self._remove(each)
                self._waiting.insert(0, each)
                continue
            each.most_reused = self._plan.context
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
        self._speculator.leave(each, sound)
        if sound:
            self.cache.release(each.lease, each.tokens)
        else:
            self.cache.condemn(each.lease)

    # A step

    def _run(self, shares: dict[Generation, int]) -> None:
        self._began = self._clock()
        spans = self._speculator.extend(list(shares), self._spans(shares))
        self._timed = self._clock()
        replies = self._runner.replies if len(shares) <= SMALL_STEP else None
        if replies and not any(each.needs_logits for each in shares):
            self._streak = Streak(replies, list(shares), spans)
            if self._speculator.is_drafting:
                self._streak.end_soon()
            return
        logits = self._runner.step(spans)
        self._speculator.keep_hidden(shares)
        self._note_step(shares, self._clock())

        row, generated = 0, self._totals.generated_tokens
        for each, span in zip(shares, spans, strict=True):
            rows = logits[row : row + span.outputs]
            if each.draft:
                self._verify(each, each.sample(rows))
            else:
                self.cache.advance(each.lease, each.tokens, span.start + len(span.tokens))
                self._deliver(each, each.advance(rows))
            row += span.outputs
        self._note_rates(shares, spans, self._clock() - self._began, generated)

    def _spans(self, shares: dict[Generation, int]) -> list[Span]:
        spans = []
        self._keep_up()
        for each, tokens in shares.items():
            start = each.lease.length
            stop, slots = self.cache.next_span(each.lease, start + tokens, len(each.request.prompt))
            shares[each] = stop - start
            self.cache.provide(each.lease, stop)
            outputs = max(0, stop - each.next_output)
            own, before = each.tokens[start:stop], tokens_before(each.tokens, start)
            span = Span(own, start, each.lease.pages, outputs, slots, before=before)
            spans.append(self._with_images(span, each.images) if each.request.images else span)
        self._upkeep_seconds = min(self._upkeep_seconds, 0)
        return spans

    def _note_rates(
        self, shares: dict[Generation, int], spans: list[Span], seconds: float, generated: int
    ) -> None:
        """`generated` is the total from before the step."""
        pairs = zip(shares, spans, strict=True)
        read = sum(
            len(span.tokens) for each, span in pairs if span.start < len(each.request.prompt)
        )
        if read:
            self._prompt_rate.note(seconds, read)
        self._reply_rate.note(seconds, self._totals.generated_tokens - generated)

    def _with_images(self, span: Span, layout: ImageLayout) -> Span:
        """Only here is an image encoded, so one whose tokens were all cached never is."""
        met = layout.within(span.start, span.start + len(span.tokens))
        return replace(
            span,
            lag=layout.lag_at(span.start),
            grids=[grid for grid, _ in met],
            features=[self._runner.encode(image) for _, image in met],
        )

    def _take_tokens(self, streak: Streak, go_on: bool) -> None:
        tokens, finished = streak.finish(), self._clock()
        shares = dict.fromkeys(streak.replies, 1)
        self._speculator.keep_hidden(shares)
        if not (go_on and streak.go_on(tokens)):
            self._streak = None
        self._note_step(shares, finished)
        seconds, self._began = finished - self._began, finished
        if not self._streak:
            self._experts = self._runner.expert_counts()
        generated = self._totals.generated_tokens
        for each, own in zip(streak.replies, streak.by_reply(tokens), strict=True):
            self._verify(each, each.accept(own))
        self._reply_rate.note(seconds, self._totals.generated_tokens - generated)
        # Asked while the next step runs, so that a reply with no draft loses no time.
        if self._streak and self._speculator.would_draft(streak.replies):
            streak.end_soon()

    def _end_streak(self) -> None:
        if self._streak:
            self._take_tokens(self._streak, go_on=False)

    def _note_step(self, shares: dict[Generation, int], finished: float) -> float:
        seconds, self._timed = finished - self._timed, finished
        self._batcher.note(shares, seconds)
        self._speculator.note_time(list(shares), seconds)
        self._upkeep_seconds += UPKEEP_SHARE * seconds
        return seconds

    def _deliver(self, each: Generation, events: Iterable[Event]) -> None:
        """Once its lease has been advanced."""
        self._conclude(each, self._report(each, events))

    def _verify(self, each: Generation, events: Iterable[Event]) -> None:
        """For a reply. Its lease gains what the step read, less the guesses that were wrong."""
        known = len(each.tokens)
        ending = self._report(each, events)
        accepted = max(0, len(each.tokens) - 1 - known)
        self.cache.advance(each.lease, each.tokens, known + accepted)
        self._totals.drafted_tokens += len(each.draft)
        self._totals.accepted_tokens += accepted
        each.draft = []
        self._conclude(each, ending)

    def _report(self, each: Generation, events: Iterable[Event]) -> Finished | EngineError | None:
        """Return what ended the request, if anything did."""
        try:
            for event in events:
                self._events.append((each.key, event))
                self._totals.generated_tokens += isinstance(event, Sampled)
                if isinstance(event, Finished):
                    return event
        except EngineError as error:
            self._events.append((each.key, Finished("error", str(error))))
            return error
        return None

    def _conclude(self, each: Generation, ending: Finished | EngineError | None) -> None:
        if ending is not None:
            self._remove(each, sound=not isinstance(ending, NonFiniteLogitsError))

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
