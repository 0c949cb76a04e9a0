"""One large step or several small ones, by the times that both took.

On a GPU a small step is a recorded graph, and a large one costs tens of milliseconds of Python.
"""

from collections import deque

import numpy as np

from engine.kernels.ops import SMALL_STEP

# More tokens than this always take a large step.
MOST_TOKENS = 16 * SMALL_STEP
# The slower way is tried again for this share of the time.
_DOUBT = 0.005
# The best of this many timings counts. A small step's first includes its recording.
_KEPT = 3


class StepSizes:
    def __init__(self) -> None:
        self._small: deque[float] = deque(maxlen=_KEPT)
        self._large: dict[int, deque[tuple[float, int]]] = {}  # between each two powers of two
        # Seconds for which one way has been chosen without a break.
        self._chose_small, self._spent = False, 0.0

    def note(self, tokens: int, seconds: float) -> None:
        if tokens == SMALL_STEP:
            self._small.append(seconds)
        elif SMALL_STEP < tokens <= MOST_TOKENS:
            octave = self._large.setdefault((tokens - 1).bit_length(), deque(maxlen=_KEPT))
            octave.append((seconds, tokens))

    def choose_small(self, tokens: int) -> bool:
        """Whether the next step should take only SMALL_STEP of these."""
        if not (SMALL_STEP < tokens <= MOST_TOKENS and self._large):
            return False
        if len(self._small) < _KEPT:
            return True
        seconds, sizes = zip(*(min(self._large[key]) for key in sorted(self._large)), strict=True)
        large, small = float(np.interp(tokens, sizes, seconds)), min(self._small)
        choice = small * tokens / SMALL_STEP < large
        if choice == self._chose_small and _DOUBT * self._spent > (large if choice else small):
            choice = not choice
        if choice != self._chose_small:
            self._chose_small, self._spent = choice, 0.0
        self._spent += small if choice else large
        return choice
