"""Hands out the pages of the KV cache."""

import heapq


class PageAllocator:
    """The lowest free page goes first, so that the highest stay untouched or can be lent."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.extent = 0  # one more than the highest page taken
        self._taken = [False] * count
        self._free = list(range(count))  # a heap

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def has_gap(self) -> bool:
        return bool(self._free) and self._free[0] < self.extent

    def take(self) -> int:
        page = heapq.heappop(self._free)
        self._taken[page] = True
        self.extent = max(self.extent, page + 1)
        return page

    def release(self, page: int) -> None:
        self._taken[page] = False
        heapq.heappush(self._free, page)
        while self.extent and not self._taken[self.extent - 1]:
            self.extent -= 1
