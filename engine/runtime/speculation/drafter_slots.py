"""Where a drafter keeps the last rows of each sequence: a window, or an unfinished group."""

from engine.runtime.generation import Generation
from engine.runtime.step import StateSlots


class DrafterSlots:
    """No snapshot holds them. After a cached prefix they are blank, which spoils only guesses."""

    def __init__(self, count: int) -> None:
        *self._free, self._blank = range(count)
        self._pairs: dict[Generation, list[int]] = {}
        self._written: set[Generation] = set()

    def for_span(self, each: Generation) -> StateSlots:
        if each not in self._pairs:
            self._pairs[each] = [self._free.pop(), self._free.pop()]
        source, target = self._pairs[each]
        return StateSlots(source if each in self._written else self._blank, target)

    def commit(self, each: Generation) -> None:
        """Its next span goes on from where the last one ends."""
        self._pairs[each].reverse()
        self._written.add(each)

    def release(self, each: Generation) -> None:
        self._free += self._pairs.pop(each, ())
        self._written.discard(each)
