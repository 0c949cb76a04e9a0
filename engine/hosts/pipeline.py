"""A scheduler that keeps a step under way on every machine."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from engine.placement.plan import Plan
from engine.runtime.batching import Batcher
from engine.runtime.generation import Generation
from engine.runtime.prefix_cache import Lease, PrefixCache
from engine.runtime.scheduler import Scheduler
from engine.runtime.step import Span, StepRunner

_NO_LOGITS = np.zeros((0, 0), np.float32)


class PipelinedRunner(StepRunner, Protocol):
    def start(self, spans: Sequence[Span]) -> None: ...

    def finish(self) -> np.ndarray: ...


class _Flight(NamedTuple):
    shares: dict[Generation, int]
    leases: list[Lease]
    spans: list[Span]
    began: float


class PipelinedScheduler(Scheduler):
    """Every machine works in one order, so a step's KV counts as written once it is started.

    The next chunk of a prompt can then follow at once. Only those who await logits sit out.
    """

    def __init__(
        self,
        runner: PipelinedRunner,
        plan: Plan,
        cache: PrefixCache | None,
        machines: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        super().__init__(runner, plan, cache, clock)
        self._pipeline = runner
        self._batcher = _GroupBatcher(plan, machines)
        self._flights: deque[_Flight] = deque()
        self._most_flights = machines + 1  # one more is on the wire

    @property
    def busy(self) -> bool:
        return bool(self._flights) or super().busy

    def _schedule(self) -> None:
        if len(self._flights) == self._most_flights or (self._flights and not self._running):
            self._land()
        else:
            super()._schedule()

    def _run(self, shares: dict[Generation, int]) -> None:
        if not shares:
            self._land()
            return
        began, spans = self._clock(), self._spans(shares)
        self._pipeline.start(spans)
        self._flights.append(_Flight(shares, [each.lease for each in shares], spans, began))
        for each, span in zip(shares, spans, strict=True):
            self.cache.advance(each.lease, each.tokens, span.start + len(span.tokens))
            if not span.outputs:
                self._deliver(each, each.advance(_NO_LOGITS))

    def _land(self) -> None:
        shares, leases, spans, began = self._flights.popleft()
        logits = self._pipeline.finish()
        now = self._clock()
        # A step took the time since the last one landed, unless they only landed in a bunch.
        self._timed = min(max(self._timed, began), now - (now - began) / self._most_flights)
        seconds = self._note_step(shares, now)
        row, generated = 0, self._totals.generated_tokens
        for each, lease, span in zip(shares, leases, spans, strict=True):
            # It may have been cancelled or preempted on the way.
            if span.outputs and each.lease is lease and each in self._running:
                self._deliver(each, each.advance(logits[row : row + span.outputs]))
            row += span.outputs
        self._note_rates(shares, spans, seconds, generated)


class _GroupBatcher(Batcher):
    """It divides the replies into as many groups as there are machines."""

    def __init__(self, plan: Plan, machines: int) -> None:
        super().__init__(plan)
        self._machines = machines

    def divide(self, running: Sequence[Generation]) -> dict[Generation, int]:
        """Nothing, if all await logits."""
        free = [each for each in running if each.lease.length <= each.next_output]
        group = -(-sum(each.pending <= 1 for each in running) // self._machines)
        replies = sorted((each for each in free if each.pending == 1), key=lambda each: each.turn)
        later = set(replies[group:])
        chosen = [each for each in free if each not in later]
        return super().divide(chosen) if chosen else {}
