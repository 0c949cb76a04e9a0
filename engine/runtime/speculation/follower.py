"""Keeps a drafter level with the running sequences, and takes drafts from it."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP, Draw
from engine.runtime.generation import Generation
from engine.runtime.sampler import NonFiniteLogitsError, choose
from engine.runtime.speculation.drafter import Drafter
from engine.runtime.speculation.drafter_slots import DrafterSlots
from engine.runtime.speculation.hit_rate import HitRate
from engine.runtime.step import Span

# For a draft's first, second and later guesses, until some have been scored.
_USUAL_HIT_RATES = 0.75, 0.65, 0.6


class _Guess(NamedTuple):
    place: int  # its index in the sequence
    token: int
    kind: int  # which hit rate it counts for


@dataclass
class _Trail:
    done: int  # the drafter's rows that have their KV, or that no guess will need
    rates: list[HitRate]
    hidden: list[np.ndarray] = field(default_factory=list)  # the model's, from row `done` on
    unscored: deque[_Guess] = field(default_factory=deque)


class Follower:
    """With no drafts, it falls behind by up to a page, and then reads that in one step."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._shift = int(drafter.reads_hidden)
        self._slots = DrafterSlots(drafter.state_slots) if drafter.state_slots else None
        self._trails: dict[Generation, _Trail] = {}
        self._rates = [HitRate(rate) for rate in _USUAL_HIT_RATES]  # of all replies

    def note_step(self, shares: Mapping[Generation, int]) -> None:
        """Right after the model's step, before anything is advanced."""
        row = 0
        for each, tokens in shares.items():
            start, count = each.lease.length, tokens + len(each.draft)
            if each not in self._trails:
                self._trails[each] = self._new_trail(each)
            trail = self._trails[each]
            if self._drafter.reads_hidden:
                # These replace any rows of wrong guesses, and may repeat some that it has read.
                rows = self._drafter.model_hidden()[row : row + count]
                unread = rows[max(trail.done - start, 0) :]
                trail.hidden[max(start - trail.done, 0) :] = unread.copy()
            row += count

    def catch_up(self) -> None:
        """Fill its part of every whole page, before the cache shares or saves that."""
        for each, trail in self._trails.items():
            self._score(each, trail)
            if trail.done < each.lease.length // PAGE_TOKENS * PAGE_TOKENS:
                self._read(each, each.lease.length)

    def leave(self, each: Generation, sound: bool) -> None:
        if each in self._trails:
            if sound:
                self._read(each, each.lease.length)
            del self._trails[each]
            if self._slots:
                self._slots.release(each)

    def chances(self, each: Generation, most: int) -> list[float]:
        """For each token of a draft, that it and all before it would be right."""
        trail = self._trails.get(each)
        if trail is None:
            return []
        self._score(each, trail)
        return list(accumulate((trail.rates[_kind(depth)].value for depth in range(most)), mul))

    def prepare(self, replies: Sequence[Generation]) -> None:
        """Read so much that `draft` takes only small steps."""
        if sum(self._stop(each) - self._trails[each].done for each in replies) > SMALL_STEP:
            for each in replies:
                self._read(each, self._stop(each) - 1)

    def draft(self, lengths: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        """Guesses are drawn with the model's own random numbers, so that the two tend to agree."""
        drafts: dict[Generation, list[int]] = {each: [] for each in lengths}
        states: dict[Generation, list[np.ndarray]] = {each: [] for each in lengths}
        spans = {each: self._span(each, self._stop(each), 1) for each in lengths}
        rows = [row for each in lengths for row in self._take_rows(each, self._stop(each))]
        for depth in range(max(lengths.values())):
            logits, hidden = self._drafter.step(list(spans.values()), _stacked(rows))
            later, rows = {}, []
            for number, (each, span) in enumerate(spans.items()):
                token = _guess(logits[number], each.sampler.foresee(depth + 1)[depth])
                drafts[each].append(token)
                if depth + 1 < lengths[each]:
                    states[each] += [] if hidden is None else [hidden[number].copy()]
                    later[each] = self._span_after(each, span, drafts[each])
                    rows += states[each][-len(later[each].tokens) :]
            spans = later
        for each, draft in drafts.items():
            self._trails[each].unscored = deque(
                _Guess(len(each.tokens) + depth, token, _kind(depth))
                for depth, token in enumerate(draft)
            )
        return drafts

    def _new_trail(self, each: Generation) -> _Trail:
        start, window = each.lease.length, self._drafter.window
        first = max(start, len(each.tokens) - window) if window else start
        return _Trail(first, [HitRate(rate.value) for rate in self._rates])

    def _score(self, each: Generation, trail: _Trail) -> None:
        while trail.unscored and trail.unscored[0].place < len(each.tokens):
            index, token, kind = trail.unscored.popleft()
            hit = each.tokens[index] == token
            trail.rates[kind].note(hit)
            self._rates[kind].note(hit)
            if not hit:
                trail.unscored.clear()
            # A whole model has read each guess but its last, and need not read a right one again.
            elif trail.unscored and not self._shift and trail.done == index < len(each.tokens) - 1:
                trail.done += 1

    def _stop(self, each: Generation) -> int:
        """After the row whose output guesses the next token."""
        return len(each.tokens) - self._shift

    def _read(self, each: Generation, stop: int) -> None:
        """The row that gives the next draft is read again then, and so does not count as done."""
        trail, stop = self._trails[each], min(stop, self._stop(each))
        last = self._stop(each) - 1
        while trail.done < stop:
            end = min(stop, trail.done + self._drafter.step_tokens)
            if self._slots and trail.done < last:  # state can be kept only where a span ends
                end = min(end, last)
            rows = _stacked(trail.hidden[: end - trail.done])
            self._drafter.step([self._span(each, end, 0)], rows)
            self._take_rows(each, min(end, last))
            if end == stop:
                return

    def _take_rows(self, each: Generation, stop: int) -> list[np.ndarray]:
        trail = self._trails[each]
        count, trail.done = stop - trail.done, stop
        taken, trail.hidden = trail.hidden[:count], trail.hidden[count:]
        if self._slots and count:
            self._slots.commit(each)
        return taken

    def _span(self, each: Generation, stop: int, outputs: int) -> Span:
        """A drafter sees no image. A head has its tokens' hidden states and positions, though."""
        start, shift = self._trails[each].done, self._shift
        tokens = [max(token, 0) for token in each.tokens[start + shift : stop + shift]]
        slots = self._slots.for_span(each) if self._slots else None
        span = Span(tokens, start, each.lease.pages, outputs, slots)
        if not (shift and each.request.images):
            return span
        grids = [grid for grid, _ in each.images.within(start, stop)]
        return replace(span, lag=each.images.lag_at(start), grids=grids)

    def _span_after(self, each: Generation, span: Span, draft: list[int]) -> Span:
        """With state, all guesses so far are read again, so that no slot need hold any."""
        if self._slots:
            return Span(
                [*draft], self._trails[each].done, span.pages, 1, self._slots.for_span(each)
            )
        lag = span.grids[-1].lag if span.grids else span.lag
        return Span(draft[-1:], span.start + len(span.tokens), span.pages, 1, lag=lag)


def _kind(depth: int) -> int:
    return min(depth, len(_USUAL_HIT_RATES) - 1)


def _stacked(rows: list[np.ndarray]) -> np.ndarray | None:
    return np.stack(rows) if rows else None


def _guess(logits: np.ndarray, draw: Draw) -> int:
    """A drafter that is broken only guesses wrong."""
    try:
        return choose(logits, draw)
    except NonFiniteLogitsError:
        return 0
