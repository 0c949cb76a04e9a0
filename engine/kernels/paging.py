"""Experts that RAM has no room for: a cache of them, filled from the checkpoint on demand.

csrc/paging/ keeps the cache. This gives it memory, files and threads, and tells it what is coming.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import TypeAlias

import numpy as np

from engine.kernels import conversion
from engine.kernels.gpu.cache import policy
from engine.kernels.mapped_files import PIECE_BYTES, pieces
from engine.kernels.ops import SMALL_STEP, ExpertWeights, Routing
from engine.native import native
from engine.weights import StoredTensor

# The least that a layer gets in RAM.
LEAST_SLOTS = 4
READERS = 12
# Running routers again pays only where misses are common. Below the first share in RAM, a small
# step guesses at the next layer's experts. Below the second, also at those of the one after, and
# near misses count.
_SHORT, _SCARCE = 0.85, 0.6
# The best near miss is worth this much of a use. On real routing, more does harm.
NEAR_MISS = 0.2

Route: TypeAlias = Callable[[np.ndarray, Routing], None]


def ranked_experts(top_k: int, choosable: int) -> int:
    """A token's choices and its near misses."""
    return max(top_k, min(4 * top_k, choosable // 2))


@dataclass(eq=False)
class PagedLayer:
    """Its bank has the experts `ids`, in that order."""

    pages: native.PagedLayer
    ids: Sequence[int]
    top_k: int
    share: float
    starters: Sequence[int]  # as many experts as it brought slots for
    route: Route | None = None
    ranked: int = 0
    following: "PagedLayer | None" = None

    def set_router(self, route: Route, choosable: int) -> None:
        """A token can choose from that many experts."""
        self.route, self.ranked = route, ranked_experts(self.top_k, choosable)

    def announce(self, program: native.Program, x: np.ndarray, experts: np.ndarray) -> None:
        """Add the ops that want a routing's experts, and run the next routers early on `x`."""
        if experts.shape[1] != self.top_k:  # a GPU's leavings in a large step, which it announced
            return
        self.pages.note_routing(program, experts)
        small = len(x) <= SMALL_STEP
        for layer in self._ahead(small):
            # A token's last choice of many is too often wrong.
            forecast = layer._best(x, layer.top_k - small * layer.top_k // 8)
            layer.pages.note_forecast(program, forecast, ranked=small)
        if self.share < _SCARCE and self.ranked > self.top_k:
            self.pages.note_near_misses(program, self._best(x, self.ranked), self.top_k)

    def _best(self, x: np.ndarray, count: int) -> np.ndarray:
        assert self.route
        experts = np.empty((len(x), count), np.int32)
        self.route(x, Routing(experts, np.empty(experts.shape, np.float32)))
        return experts

    def _ahead(self, small: bool) -> Iterator["PagedLayer"]:
        """The layers whose routing is worth foreseeing from this one's input."""
        layer = self.following
        for _ in range((self.share < _SHORT) + (self.share < _SCARCE) if small else 1):
            # A prompt's last layer runs on few rows or none.
            if not (layer and layer.route and (small or layer.following)):
                return
            yield layer
            layer = layer.following

    def load(self) -> None:
        """Fill its slots, so that the first prompt reads no more than any other."""
        for _ in self.arrivals(self.starters):
            pass

    def want(self, experts: Iterable[int]) -> None:
        self.pages.want(self._places(experts))

    def guess(self, experts: Iterable[int]) -> None:
        self.pages.guess(self._places(experts))

    def arrivals(self, experts: Iterable[int]) -> Iterator[dict[int, list[np.ndarray]]]:
        """Their three matrices, for several at a time. These are valid until the next are asked."""
        left = self._places(experts)
        while left:
            taken = self.pages.take(left)
            try:
                yield {self.ids[place]: self.pages.matrices(place) for place in taken}
            finally:
                self.pages.release(taken)
            left = [place for place in left if place not in taken]

    def _places(self, experts: Iterable[int]) -> list[int]:
        return list(map(self.ids.index, map(int, experts)))


class Pager:
    """`share` is the part of the experts that RAM may hold."""

    def __init__(
        self, share: float, large_pages: bool, place: Callable[[Sequence[np.ndarray]], None]
    ) -> None:
        self.cache = native.Pager(policy.FAST_FADE, policy.SLOW_FADE, policy.FAST_SHARE, NEAR_MISS)
        self.layers: dict[native.ExpertBank, PagedLayer] = {}
        self._share, self._large_pages, self._place = share, large_pages, place
        self.capacity = 0  # bytes
        self._owed = 0.0  # slots that rounding has withheld
        self._stand_ins: dict[int, np.ndarray] = {}
        self._readers = _Readers(self.cache)
        weakref.finalize(self, self._readers.stop)

    def stand_ins(self, tensors: Sequence[StoredTensor]) -> list[np.ndarray]:
        """What to make a paged bank's matrices from. Nothing reads it, so it takes no RAM."""
        for size in {each.nbytes for each in tensors} - self._stand_ins.keys():
            self._stand_ins[size] = native.allocate(size)
        return [self._stand_ins[each.nbytes] for each in tensors]

    def add_layer(
        self,
        bank: native.ExpertBank,
        weights: ExpertWeights,
        top_k: int,
        ids: Sequence[int],
        kept: int = 0,
    ) -> None:
        """In the model's order. The first `kept` of the bank's experts are in RAM for good."""
        if kept == len(ids):
            return
        projections = weights.gate, weights.up, weights.down
        sources = [
            (self._readers.file(stored.path), stored.offset) if stored.in_place else None
            for expert in ids[kept:]
            for stored in (each[expert] for each in projections)
        ]
        memory = self._slots([each[0].nbytes for each in projections], len(ids) - kept)
        self._readers.layers.append((projections, ids))
        self.capacity += memory.size
        pages = self.cache.add_layer(bank, kept, sources, memory.reshape(-1))
        layer = PagedLayer(pages, ids, top_k, self._share, ids[kept:][: len(memory)])
        if earlier := next(reversed(self.layers.values()), None):
            earlier.following = layer
        self.layers[bank] = layer

    def _slots(self, sizes: list[int], experts: int) -> np.ndarray:
        """A row for each."""
        *starts, slot = accumulate(map(native.UnbufferedFile.room_for, sizes), initial=0)
        whole, self._owed = divmod(self._owed + self._share * experts * sum(sizes) / slot, 1)
        count = min(max(int(whole), LEAST_SLOTS), experts)
        memory = native.allocate(count * slot, self._large_pages).reshape(count, slot)
        parts = list(zip(starts, sizes, strict=True))
        self._place([row[at : at + size] for row in memory for at, size in parts])
        return memory


class _Readers:
    """Threads that read natively, and come back to Python only for what must be converted."""

    def __init__(self, experts: native.Pager) -> None:
        self.layers: list[tuple[Sequence[Sequence[StoredTensor]], Sequence[int]]] = []
        self.file = cache(native.UnbufferedFile)
        self._cache = experts
        self._threads = [
            threading.Thread(target=self._work, name="pager", daemon=True) for _ in range(READERS)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        self._cache.close()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _work(self) -> None:
        native.favour_current_thread()
        room = native.allocate(native.UnbufferedFile.room_for(PIECE_BYTES))

        def read(path: Path, offset: int, out: memoryview) -> None:
            for done in range(0, len(out), PIECE_BYTES):
                size = min(PIECE_BYTES, len(out) - done)
                start = self.file(path).read(offset + done, size, room)
                np.frombuffer(out, np.uint8, size, done)[:] = room[start : start + size]

        conversion.reader.set(read)
        while piece := self._cache.read():
            projections, ids = self.layers[piece.layer]
            stored, error = projections[piece.matrix][ids[piece.place]], ""
            try:
                for part in list(pieces([(stored, piece.out())]))[piece.part :: piece.parts]:
                    conversion.fill(*part)
            except Exception as failure:  # The step that waits for it reports it.
                error = str(failure) or repr(failure)
            self._cache.finish(piece, error.encode(errors="replace").decode())
