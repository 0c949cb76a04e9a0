"""Keeps the cache of paged experts within the RAM that other programs leave."""

import threading
import time
import weakref

from engine.kernels.paging import Pager
from engine.placement.paging import spare_bytes
from engine.placement.probe import probe_memory

_LOOK_SECONDS = 0.25
# After so many looks with no step, the disk has time to fill empty slots.
_IDLE_LOOKS = 4


class RamWatch:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        # Half of what the plan left, so that the cache yields only to something unplanned.
        self._reserve = spare_bytes(probe_memory().available) // 2
        self._uses = self._idle = 0

    def look(self, pager: Pager, available: int) -> None:
        cache = pager.cache
        # Every rank sees the same shortage.
        cache.limit(max(0, cache.bytes_in_use + (available - self._reserve) // self._ranks))
        before, self._uses = self._uses, cache.counts().uses
        self._idle = self._idle + 1 if self._uses == before else 0
        if self._idle % _IDLE_LOOKS == _IDLE_LOOKS - 1:
            cache.fill()

    def follow(self, pager: Pager) -> None:
        """Look on a thread of its own, for as long as the pager lives."""
        threading.Thread(target=self._keep_looking, args=(weakref.ref(pager),), daemon=True).start()

    def _keep_looking(self, reference: weakref.ref[Pager]) -> None:
        while pager := reference():
            self.look(pager, probe_memory().available)
            del pager
            time.sleep(_LOOK_SECONDS)
