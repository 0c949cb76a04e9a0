"""Decides, step by step, which replies get drafts and how long those are."""

from collections.abc import Sequence
from dataclasses import replace

from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP
from engine.placement.plan import Plan
from engine.runtime.generation import Generation
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.speculation.costs import StepCosts
from engine.runtime.speculation.lengths import Choice, choose_lengths
from engine.runtime.speculation.lookup import Lookup
from engine.runtime.step import Span


class Speculator:
    """Drafts only fill up a small step of replies: any other step is busy enough without them.

    A draft ends with its reply's page. So it takes no memory, and attention divides the context
    as it would for each token alone, which keeps the rounding the same.
    """

    def __init__(self, plan: Plan, cache: PrefixCache) -> None:
        self._longest = plan.draft_tokens
        self._step_tokens = min(SMALL_STEP, plan.step_tokens, plan.step_outputs)
        self._cache = cache
        self._costs = StepCosts()
        self._lookups: dict[Generation, Lookup] = {}

    def extend(self, running: Sequence[Generation], spans: list[Span]) -> list[Span]:
        """Give drafts to a step's requests, and return their spans with those."""
        pairs = list(zip(running, spans, strict=True))
        if not (self._has_room(running) and all(len(s.tokens) == e.pending for e, s in pairs)):
            return spans
        for each, length in zip(running, self._choose(running).lengths, strict=True):
            each.draft = self._lookups[each].draft(length) if length else []
        return [self._with_draft(each, span) if each.draft else span for each, span in pairs]

    def would_draft(self, replies: Sequence[Generation]) -> bool:
        return self._has_room(replies) and any(self._choose(replies).lengths)

    def note_step(self, running: Sequence[Generation], seconds: float) -> None:
        """Call it before the requests are advanced."""
        if self._has_room(running):
            tokens = sum(each.pending + len(each.draft) for each in running)
            self._costs.note([each.key for each in running], tokens, seconds)

    def forget(self, each: Generation) -> None:
        self._lookups.pop(each, None)

    def _has_room(self, running: Sequence[Generation]) -> bool:
        return (
            self._longest > 0
            and sum(each.pending for each in running) < self._step_tokens
            and all(each.lease.length >= len(each.request.prompt) for each in running)
        )

    def _choose(self, replies: Sequence[Generation]) -> Choice:
        chances = [self._lookup(each).chances(self._most(each)) for each in replies]
        if self._costs.plain_seconds([each.key for each in replies]) is None:
            return Choice(1.0, [0] * len(replies))
        behind = sum(each.pending - 1 for each in replies)
        costs = self._costs.table(len(replies))[behind : self._step_tokens - len(replies) + 1]
        spare = self._cache.spare_slots
        if spare is not None:
            for own in sorted(chances, reverse=True)[spare:]:
                own.clear()
        return choose_lengths(chances, costs, rereads=spare is not None)

    def _most(self, each: Generation) -> int:
        return min(self._longest, each.room - 1, -len(each.tokens) % PAGE_TOKENS)

    def _lookup(self, each: Generation) -> Lookup:
        if each not in self._lookups:
            self._lookups[each] = Lookup(each.tokens)
        lookup = self._lookups[each]
        lookup.follow(each.tokens)
        return lookup

    def _with_draft(self, each: Generation, span: Span) -> Span:
        known, count = len(each.tokens), len(each.draft)
        return replace(
            span,
            tokens=[*span.tokens, *each.draft],
            outputs=span.outputs + count,
            slots=self._cache.draft_slots(each.lease, known, known + count),
        )
