"""How many tokens of prompt to read in a step, from the times that earlier steps took.

Nothing can interrupt a step, so short ones are kind to others. But a step has a fixed cost, which
is large where experts stream over PCIe, so it is never cut to a size that wastes most of its time.
"""

from typing import NamedTuple

import numpy as np

from engine.kernels.ops import PAGE_TOKENS, SMALL_STEP, pages_for


class Patience(NamedTuple):
    seconds: float  # a step may always take this long
    # Beyond that, a chunk is doubled only if that reads tokens this much faster.
    gain: float
    # Whether to try sizes far above any that has been timed.
    bold: bool


# Only a cancellation or a new request could be waiting.
ALONE = Patience(5.0, 1.05, bold=True)
HURRIED = Patience(0.5, 1.33, bold=False)
# A time is forgotten after this many chunks, in case a compile or a busy machine spoiled it.
_MEMORY = 32


class _Timing(NamedTuple):
    tokens: int
    seconds: float
    number: int


class Pacer:
    def __init__(self, most_tokens: int) -> None:
        self._most = most_tokens
        self._timings: dict[int, _Timing] = {}  # the latest between each two powers of two
        self._count = 0

    def note(self, tokens: int, seconds: float) -> None:
        if tokens <= SMALL_STEP:
            return
        self._count += 1
        # A smaller step takes no longer than this one, and a larger one no longer for each token.
        self._timings = {
            octave: old._replace(seconds=min(old.seconds, seconds * max(1, old.tokens / tokens)))
            for octave, old in self._timings.items()
            if old.number > self._count - _MEMORY
        }
        self._timings[(tokens - 1).bit_length()] = _Timing(tokens, seconds, self._count)

    def chunk(self, patience: Patience) -> int:
        doublings = range((pages_for(self._most) - 1).bit_length())
        sizes = [*(PAGE_TOKENS << each for each in doublings), self._most]
        if not self._timings:
            return self._most if patience.bold else min(self._most, 2 * PAGE_TOKENS)
        largest = max(self._timings.values())
        if not patience.bold:
            safe = max(2 * largest.tokens, largest.tokens * patience.seconds / largest.seconds)
            sizes = [size for size in sizes if size <= safe] or sizes[:1]
        least = max(sum(self._seconds(size) <= patience.seconds for size in sizes) - 1, 0)
        return max(
            sizes[least:],
            key=lambda size: size / self._seconds(size) / patience.gain ** size.bit_length(),
        )

    def cut(self, left: int, chunk: int, room: int) -> int:
        """How many of a prompt's `left` tokens to read now, so as not to leave a small tail."""
        if left <= min(chunk + chunk // 2, room):
            return left
        chunk = min(chunk, room)
        if left < 2 * chunk:
            half = min(chunk, pages_for(left // 2) * PAGE_TOKENS)
            if self._in_two(left, half) <= self._in_two(left, chunk) * 1.001:
                return half
        return chunk

    def _in_two(self, tokens: int, first: int) -> float:
        return self._seconds(first) + self._seconds(tokens - first)

    def _seconds(self, tokens: int) -> float:
        """Hopeful outside the sizes that have been timed, so that they get tried."""
        sizes, seconds, _ = zip(_Timing(0, 0, 0), *sorted(self._timings.values()), strict=True)
        return max(float(np.interp(tokens, sizes, seconds)), 1e-9)
