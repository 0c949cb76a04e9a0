"""Divides each step among the requests that are running."""

from collections.abc import Sequence
from itertools import count

from engine.kernels.ops import SMALL_STEP
from engine.placement.plan import Plan
from engine.runtime.generation import Generation
from engine.runtime.pacing import ALONE, HURRIED, Pacer
from engine.runtime.step_sizes import StepSizes

# After a chunk of a long prompt, replies get steps of their own for this share of its time.
REPLY_SHARE = 0.5
# The shortest prompt goes first, until the oldest has been overtaken this many times in a row.
MOST_OVERTAKEN = 3


class Batcher:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._pacer = Pacer(plan.step_tokens)
        self._sizes = StepSizes()
        self._turns = count(1)
        self._overtaken = 0
        self._reply_seconds = 0.0

    def divide(self, running: Sequence[Generation]) -> dict[Generation, int]:
        """How many tokens each gets. `running` has the oldest first."""
        shares = self._in_one_step(running)
        if self._plan.gpu and self._sizes.choose_small(sum(shares.values())):
            shares = _small_part(shares)
        for each in shares:
            each.turn = next(self._turns)
        return shares

    def note(self, shares: dict[Generation, int], seconds: float) -> None:
        """Call it before the requests are advanced."""
        self._sizes.note(sum(shares.values()), seconds)
        if all(tokens == 1 for tokens in shares.values()):
            self._reply_seconds -= seconds
            return
        self._pacer.note(sum(shares.values()), seconds)
        if any(tokens < each.pending for each, tokens in shares.items()):
            self._reply_seconds = REPLY_SHARE * seconds

    def _in_one_step(self, running: Sequence[Generation]) -> dict[Generation, int]:
        """Every reply gets one token."""
        shares = {each: 1 for each in running if each.pending == 1}
        prompts = [each for each in running if each.pending > 1]
        if not prompts:
            self._reply_seconds = 0.0
            return shares
        chunk = self._pacer.chunk(HURRIED)
        short = [each for each in prompts if each.pending <= chunk]
        if shares and self._reply_seconds > 0:
            prompts = short
        elif not shares and (not short or len(prompts) == 1):
            chunk = self._pacer.chunk(ALONE)
        if prompts:
            self._add_prompts(shares, self._in_order(prompts), chunk)
        return shares

    def _in_order(self, prompts: list[Generation]) -> list[Generation]:
        due = prompts[0] if self._overtaken == MOST_OVERTAKEN else None
        order = sorted(prompts, key=lambda each: (each is not due, each.pending))
        self._overtaken = 0 if order[0] is prompts[0] else self._overtaken + 1
        return order

    def _add_prompts(
        self, shares: dict[Generation, int], prompts: list[Generation], chunk: int
    ) -> None:
        room, outputs = self._plan.step_tokens - len(shares), self._plan.step_outputs - len(shares)
        # Steps are timed with their replies' tokens, so those count against the chunk.
        chunk = max(chunk - len(shares), chunk // 2)
        for each in prompts:
            if chunk <= 0 or room <= 0:
                break
            silent = each.next_output - each.lease.length  # tokens that give no logits
            tokens = min(self._pacer.cut(each.pending, chunk, room), silent + outputs)
            if tokens:
                shares[each] = tokens
                outputs -= max(0, tokens - silent)
                room -= tokens
                chunk = chunk - tokens if tokens == each.pending else 0


def _small_part(shares: dict[Generation, int]) -> dict[Generation, int]:
    """Those that have waited longest go first."""
    part, room = {}, SMALL_STEP
    for each in sorted(shares, key=lambda each: each.turn):
        if tokens := min(shares[each], room):
            part[each] = tokens
            room -= tokens
    return part
