"""How a step passes between the processes of a team: out from rank 0, and its logits back.

A KV page on its way to or from rank 0 counts as a step.
"""

import pickle
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from engine.kernels.exchange import Exchange
from engine.kernels.ops import PAGE_TOKENS
from engine.layers.base import LOOK_BACK
from engine.layers.decoder import Decoder
from engine.native import native
from engine.placement.image_memory import relayed_levels
from engine.placement.team import Team
from engine.runtime.step import Span

# Each rank has a line of 64-bit words, which it alone writes: counts of the steps for which it has
# handed on hidden states, and of those that it has finished.
_LINE = 128
HANDED_ON, FINISHED = 0, 8
# Longer than the gaps between a reply's steps.
_SPIN_SECONDS = 0.002


class PageMove(NamedTuple):
    page: int
    outward: bool  # from the ranks' KV to the relay
    of_state: bool = False  # then `page` is a slot of recurrent state


class HeadStep(NamedTuple):
    """A step of the prediction head."""

    spans: list[Span]


Work: TypeAlias = list[Span] | HeadStep | PageMove


@dataclass(frozen=True)
class TeamMemory:
    """The front makes this for each new set of workers, and keeps it while they live."""

    relay: native.SharedMemory
    exchange: native.SharedMemory | None

    @staticmethod
    def allocate(decoder: Decoder, team: Team) -> "TeamMemory":
        floats = _step_floats(decoder, team)
        exchange = Exchange.allocate(team.ranks, floats) if team.shares else None
        return TeamMemory(native.SharedMemory(sum(_sizes(decoder, team))), exchange)


def _plain(span: Span) -> tuple[object, ...]:
    tokens, pages, before = (
        list(map(int, each)) for each in (span.tokens, span.pages, span.before)
    )
    if span.grids:  # an image's stand-ins for tokens may be large numbers
        tokens, before = [0] * len(tokens), []
    return tokens, span.start, pages, span.outputs, span.slots, span.lag, span.grids, (), before


def _step_floats(decoder: Decoder, team: Team) -> int:
    return team.plans[0].step_tokens * decoder.hidden_size


def _sizes(decoder: Decoder, team: Team) -> list[int]:
    """Of the counters, orders, hidden states with features, logits, and parts of page and slot."""
    plan = team.plans[0]
    numbers = plan.step_sequences * (plan.kv_pages + 26 + 2 * LOOK_BACK) + plan.step_tokens
    if decoder.vision:  # each token may be an image
        numbers += 4 * plan.step_tokens + 16
    states = (1 + relayed_levels(decoder, team)) * plan.step_tokens * decoder.residual_size
    logits = plan.step_outputs * decoder.vocabulary_size
    parts = [team.part(decoder, rank) for rank in range(team.ranks)]
    moved = [PAGE_TOKENS * sum(b.attention.kv_bytes_per_token for b in p.blocks) for p in parts]
    if decoder.draft:
        moved[0] += PAGE_TOKENS * sum(b.attention.kv_bytes_per_token for b in decoder.draft.blocks)
    moved += (part.state_bytes for part in parts)
    return [team.ranks * _LINE, 8 * numbers, 4 * states, 4 * logits, *moved]


class Relay:
    """Rank 0 starts a step only when all have finished the last, so one copy of each is enough."""

    def __init__(self, memory: TeamMemory, decoder: Decoder, team: Team, rank: int) -> None:
        self._memory, self._rank, self._ranks = memory.relay, rank, team.ranks
        edges = np.cumsum(_sizes(decoder, team))
        _, self._order, hidden, logits, *parts, _ = np.split(memory.relay.view(), edges)
        _, self.page, self.state, _ = np.split(memory.relay.view(), edges[3 :: team.ranks])
        self._own_parts = parts[rank :: team.ranks]
        states = hidden.view(np.float32).reshape(
            -1, team.plans[0].step_tokens, decoder.residual_size
        )
        self.hidden, self.deep_features = states[0], states[1:]
        self.logits = logits.view(np.float32).reshape(team.plans[0].step_outputs, -1)
        self.exchange = None
        if memory.exchange:
            floats = _step_floats(decoder, team)
            self.exchange = Exchange.attach(memory.exchange, rank, team.ranks, floats)
        self._step = 0

    def own_part(self, move: PageMove) -> np.ndarray:
        """Of `page` or of `state`."""
        return self._own_parts[move.of_state]

    def begin_step(self) -> None:
        self._step += 1

    def write_order(self, kv_extent: int, work: Work) -> None:
        of_head = isinstance(work, HeadStep)
        spans = work.spans if isinstance(work, HeadStep) else work
        plain = spans if isinstance(spans, PageMove) else [_plain(span) for span in spans]
        data = pickle.dumps((kv_extent, plain, of_head))
        self._order.data[: len(data)] = data

    def read_order(self) -> tuple[int, Work]:
        kv_extent, work, of_head = pickle.loads(self._order.data)
        if not isinstance(work, PageMove):
            work = [Span(*fields) for fields in work]
        return kv_extent, HeadStep(work) if of_head else work

    def announce(self, event: int) -> None:
        self._memory.store_and_wake(self._rank * _LINE + event, self._step)

    def awaited_ranks(self) -> list[int]:
        """For an onlooker: the ranks that wait for no other, the likeliest to be stuck first."""
        words = self._memory.view()[: self._ranks * _LINE].view(np.uint64).reshape(self._ranks, -1)
        handed_on, finished = words[:, HANDED_ON // 8].tolist(), words[:, FINISHED // 8].tolist()
        followers = range(1, self._ranks)
        if self.exchange is None:
            return [rank for rank in followers if handed_on[rank - 1] > finished[rank]] or [0]
        stepping = [*(rank for rank in followers if handed_on[0] > finished[rank]), 0]
        # After a time-out, a rank may wait at a meeting for one that has posted more rounds.
        come = {
            rank: (self.exchange.meetings(rank), self.exchange.posted(rank)) for rank in stepping
        }
        last = (rank for rank in stepping if come[rank] == min(come.values()))
        return sorted(last, key=self.exchange.chunks)

    def await_rank(self, rank: int, event: int) -> None:
        """For as long as it takes: the front ends the whole team if a rank dies or hangs."""
        at = rank * _LINE + event
        while not self._memory.wait_while_equal(at, self._step - 1, 60.0, _SPIN_SECONDS):
            pass
