"""What more tokens add to a step of replies, by the times that steps took.

Times drift with the context and the machine's load. So each is kept as a multiple of the plain
steps around it, which have one token of each reply.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from statistics import median_low

import numpy as np

from engine.kernels.ops import SMALL_STEP

# After this many steps without a plain one, one is due.
PLAIN_EVERY = 48
# Timings are dropped after this many steps, in case a busy machine spoiled them.
FORGET_EVERY = 1024
# The median of this many counts, and the better of the first two: one includes a recording.
_KEPT = 5
# Sizes that have not been timed are taken to be cheap, so that they get tried.
_UNTIMED_TOKEN, _HOPE = 0.25, 0.75
_UNTIMED_ROUND = 0.05


class StepCosts:
    def __init__(self) -> None:
        self._replies: Sequence[int] = ()
        self._plain: deque[float] = deque(maxlen=3)
        self._steps = self._plain_step = 0
        # By the number of replies, and then of further tokens.
        self._timed: dict[int, dict[int, deque[float]]] = defaultdict(dict)
        self._timed_step: dict[tuple[int, int], int] = {}
        self._tables: dict[int, list[float]] = {}
        self._rounds: deque[float] = deque(maxlen=_KEPT)

    @property
    def round(self) -> float:
        """What a drafter takes to give each reply one more guess. Its first steps are recorded."""
        return median_low(self._rounds) if len(self._rounds) == _KEPT else _UNTIMED_ROUND

    def needs_plain_step(self, replies: Sequence[int]) -> bool:
        """For the replies with these keys."""
        fresh = replies == self._replies and self._steps - self._plain_step < PLAIN_EVERY
        return not (fresh and self._plain)

    def note_round(self, seconds: float) -> None:
        self._rounds.append(seconds / median_low(self._plain))

    def note(self, replies: Sequence[int], tokens: int, seconds: float) -> None:
        count = len(replies)
        if replies != self._replies:
            self._replies = replies
            self._plain.clear()
        self._steps += 1
        if tokens == count:
            self._plain.append(max(seconds, 1e-9))
            self._plain_step = self._steps
        elif self._plain:
            timings = self._timed[count].setdefault(tokens - count, deque(maxlen=_KEPT))
            timings.append(seconds / median_low(self._plain))
            self._timed_step[count, tokens - count] = self._steps
            self._tables.pop(count, None)
        if self._steps % PLAIN_EVERY == 0:
            self._forget()

    def table(self, replies: int) -> list[float]:
        """The cost of a step with 0, 1, 2... further tokens, in plain steps."""
        if replies not in self._tables:
            self._tables[replies] = self._estimate(replies)
        return self._tables[replies]

    def _estimate(self, replies: int) -> list[float]:
        timed = sorted(self._timed[replies].items())
        known = {0: 1.0} | {more: max(1, median_low(each)) for more, each in timed if len(each) > 1}
        last = max(known)
        slope = _HOPE * (known[last] - 1) / last if last else _UNTIMED_TOKEN / replies
        known[SMALL_STEP] = known[last] + slope * (SMALL_STEP - last)
        sizes = range(SMALL_STEP - replies + 1)
        costs: list[float] = np.interp(sizes, list(known), list(known.values())).tolist()
        return costs

    def _forget(self) -> None:
        for (replies, more), step in list(self._timed_step.items()):
            if self._steps - step >= FORGET_EVERY:
                del self._timed_step[replies, more], self._timed[replies][more]
                self._tables.pop(replies, None)
