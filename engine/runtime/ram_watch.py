"""Keeps the cache of paged experts within the RAM that other programs, KV and steps leave."""

import threading
import time
import weakref

from engine.kernels.paging import Pager
from engine.placement.paging import spare_bytes
from engine.placement.plan import Plan
from engine.placement.probe import probe_memory

_LOOK_SECONDS = 0.25


class RamWatch:
    """It looks from a thread of its own, once started and for as long as it lives."""

    def __init__(self, pager: Pager, plan: Plan, ranks: int) -> None:
        self._pager, self._plan, self._ranks = pager, plan, ranks
        # Half of what the plan left, so that the cache yields only to something unplanned.
        self._reserve = spare_bytes(probe_memory().available) // 2
        self._pages = self._tokens = 0  # the most so far, since memory once touched stays
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=_keep_looking, args=(weakref.ref(self),), daemon=True).start()

    def make_room(self, pages: int = 0, tokens: int = 0) -> None:
        """Before that many KV pages are touched, or a step of that size runs."""
        if pages > self._pages or tokens > self._tokens:
            self._pages, self._tokens = max(pages, self._pages), max(tokens, self._tokens)
            self.look(probe_memory().available)

    def look(self, available: int) -> None:
        plan, pager = self._plan, self._pager
        with self._lock:
            recalled = plan.kv_loan * self._pages / plan.kv_pages
            recalled += plan.step_loan * self._tokens / plan.step_tokens
            planned = int(pager.capacity * (1 - recalled / (plan.most_paged_share or 1)))
            # Every rank sees the same shortage.
            free = pager.cache.bytes_in_use + (available - self._reserve) // self._ranks
            pager.cache.limit(max(0, min(planned, free)))


def _keep_looking(reference: weakref.ref[RamWatch]) -> None:
    while watch := reference():
        watch.look(probe_memory().available)
        del watch
        time.sleep(_LOOK_SECONDS)
