"""Decides, step by step, which replies get drafts, from where, and how long."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP
from engine.placement.plan import Plan
from engine.runtime.generation import Generation
from engine.runtime.prefix_cache import PrefixCache
from engine.runtime.speculation.costs import StepCosts
from engine.runtime.speculation.drafter import Drafter
from engine.runtime.speculation.follower import Follower
from engine.runtime.speculation.lengths import Choice, choose_lengths
from engine.runtime.speculation.lookup import Lookup
from engine.runtime.step import Span

# A drafter that does not pay still makes trial drafts, which are scored but take no part in a step.
# They take this share of the time, but come at least once in so many steps.
_TRIAL_SHARE, _TRIAL_TOKENS, _MOST_IDLE_STEPS = 0.005, 2, 512


class _Order(NamedTuple):
    lengths: list[int]
    follower: Follower | None = None  # if the drafts are not the lookup's
    is_trial: bool = False


class Speculator:
    """Drafts only fill up a small step of replies: any other step is busy enough without them.

    A draft ends with its reply's page. So it takes no memory, and attention divides the context
    as it would for each token alone, which keeps the rounding the same.
    """

    def __init__(
        self, plan: Plan, cache: PrefixCache, drafter: Drafter | None, clock: Callable[[], float]
    ) -> None:
        self._longest = plan.draft_tokens
        self._step_tokens = min(SMALL_STEP, plan.step_tokens, plan.step_outputs)
        self._cache, self._clock = cache, clock
        self._costs = StepCosts()
        self._lookups: dict[Generation, Lookup] = {}
        self._follower = Follower(drafter) if drafter else None
        self._idle_steps = 0 if drafter else _MOST_IDLE_STEPS  # since the last draft

    @property
    def is_drafting(self) -> bool:
        """Whether a step without drafts is likely to be only a pause."""
        return self._idle_steps <= 1

    def extend(self, running: Sequence[Generation], spans: list[Span]) -> list[Span]:
        """Give drafts to a step's requests, and return their spans with those."""
        pairs = list(zip(running, spans, strict=True))
        if not (self._has_room(running) and all(len(s.tokens) == e.pending for e, s in pairs)):
            return spans
        order = self._order(running)
        lengths = {each: n for each, n in zip(running, order.lengths, strict=True) if n}
        if not lengths:
            return spans
        self._idle_steps = 0
        if order.follower:
            drafts = self._timed_drafts(order.follower, lengths)
        else:
            drafts = {each: self._lookups[each].draft(n) for each, n in lengths.items()}
        for each in () if order.is_trial else drafts:
            each.draft = drafts[each]
        return [self._with_draft(each, span) if each.draft else span for each, span in pairs]

    def would_draft(self, replies: Sequence[Generation]) -> bool:
        return self._has_room(replies) and any(self._order(replies).lengths)

    def keep_hidden(self, shares: Mapping[Generation, int]) -> None:
        """Right after a step, before the next one starts."""
        if self._follower:
            self._follower.note_step(shares)

    def note_time(self, running: Sequence[Generation], seconds: float) -> None:
        """Call it before the requests are advanced."""
        if self._has_room(running):
            tokens = sum(each.pending + len(each.draft) for each in running)
            self._costs.note([each.key for each in running], tokens, seconds)
            self._idle_steps += 1

    def catch_up(self) -> None:
        """Between steps, before the cache is asked for anything."""
        if self._follower:
            self._follower.catch_up()

    def leave(self, each: Generation, sound: bool) -> None:
        """Before its lease ends."""
        self._lookups.pop(each, None)
        if self._follower:
            self._follower.leave(each, sound)

    def _has_room(self, running: Sequence[Generation]) -> bool:
        return (
            self._longest > 0
            and sum(each.pending for each in running) < self._step_tokens
            and all(each.lease.length >= len(each.request.prompt) for each in running)
        )

    def _order(self, replies: Sequence[Generation]) -> _Order:
        follower, limits = self._follower, {each: self._most(each) for each in replies}
        quoted = [self._lookup(each).chances(most) for each, most in limits.items()]
        if self._costs.needs_plain_step([each.key for each in replies]):
            return _Order([0] * len(replies))
        best = self._choose(replies, quoted, 0.0)
        if follower is None:
            return _Order(best.lengths)
        guessed = [follower.chances(each, most) for each, most in limits.items()]
        other = self._choose(replies, guessed, self._costs.round)
        if other.speedup > best.speedup:
            return _Order(other.lengths, follower)
        idle = min(_TRIAL_TOKENS * self._costs.round / _TRIAL_SHARE, _MOST_IDLE_STEPS)
        if self._idle_steps >= idle and not any(best.lengths):
            return _Order([min(len(own), _TRIAL_TOKENS) for own in guessed], follower, True)
        return _Order(best.lengths)

    def _choose(
        self, replies: Sequence[Generation], chances: list[list[float]], round_cost: float
    ) -> Choice:
        behind = sum(each.pending - 1 for each in replies)
        costs = self._costs.table(len(replies))[behind : self._step_tokens - len(replies) + 1]
        spare = self._cache.spare_slots
        if spare is not None:
            for own in sorted(chances, reverse=True)[spare:]:
                own.clear()
        return choose_lengths(chances, costs, round_cost=round_cost, rereads=spare is not None)

    def _most(self, each: Generation) -> int:
        return min(self._longest, each.room - 1, -len(each.tokens) % PAGE_TOKENS)

    def _lookup(self, each: Generation) -> Lookup:
        if each not in self._lookups:
            self._lookups[each] = Lookup(each.tokens)
        lookup = self._lookups[each]
        lookup.follow(each.tokens)
        return lookup

    def _timed_drafts(
        self, follower: Follower, lengths: Mapping[Generation, int]
    ) -> dict[Generation, list[int]]:
        follower.prepare(list(lengths))
        began = self._clock()
        drafts = follower.draft(lengths)
        self._costs.note_round((self._clock() - began) / max(lengths.values()))
        return drafts

    def _with_draft(self, each: Generation, span: Span) -> Span:
        known, count = len(each.tokens), len(each.draft)
        return replace(
            span,
            tokens=[*span.tokens, *each.draft],
            outputs=span.outputs + count,
            slots=self._cache.draft_slots(each.lease, known, known + count),
        )
