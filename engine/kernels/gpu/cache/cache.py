"""The expert cache of one GPU: its layers, and all that the host does for it between steps."""

from collections.abc import Callable

import numpy as np
import torch

from engine.kernels.gpu import rows
from engine.kernels.gpu.cache import orders
from engine.kernels.gpu.cache.fetching import part_count
from engine.kernels.gpu.cache.large_steps import LargeSteps
from engine.kernels.gpu.cache.layer import CachedLayer
from engine.kernels.gpu.cache.ledger import LOCKED, PINNED, UNPINNED, Ledger
from engine.kernels.gpu.cache.loans import Loan
from engine.kernels.gpu.cache.small_steps import SmallSteps
from engine.kernels.gpu.cache.store import Store
from engine.kernels.gpu.experts import ExpertType, Mixture, SlotLayout
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.waits import Trace
from engine.kernels.ops import SMALL_STEP, ExpertCounts, ExpertShare, ExpertWeights

# Only the host can bring in experts that are not pinned. It does so every few steps, for a few of
# each layer, and only for those whose gain pays for the copy.
_RESTOCK_STEPS, _RESTOCK_EXPERTS, _RESTOCK_MARGIN = 16, 4, 0.1


class ExpertCache:
    def __init__(self, kit: Kit, layout: SlotLayout) -> None:
        self._kit, self._first = kit, layout
        self.layers: list[CachedLayer] = []
        self._ledger = Ledger(kit.stream, kit.arena, kit.pinned)
        self.small_steps = SmallSteps(kit, layout)
        self._large_steps = LargeSteps(kit, layout)
        self._counts = kit.pinned.zeros((orders.COUNTER_WORDS,), "int64", "the expert cache")
        self._shares: dict[SlotLayout, torch.Tensor] = {}
        self._settled = self._steps = self._small_extent = 0
        self._loans: dict[str, Loan] = {}

    def add_layer(
        self, weights: ExpertWeights, kind: ExpertType, share: ExpertShare, locked: np.ndarray
    ) -> CachedLayer:
        """`locked` is the table of the experts that never leave VRAM."""
        kit, layout, first = self._kit, kind.layout, self._first
        sizes = [(each.experts, each.top_k, each.hidden, each.inner) for each in (layout, first)]
        if sizes[0] != sizes[1]:
            raise ValueError("a GPU's cached layers must have the same sizes")
        store = Store(kit, weights, layout, share)
        page = self._ledger.add_page(layout.experts, part_count(layout))
        books = page.host
        books.role[share.held], books.role[share.on_host] = LOCKED.value, UNPINNED.value
        # The cache starts with experts that a small step could not fetch.
        filled = np.array(share.on_host[len(share.on_host) - share.slots :], np.int64)
        slots = kit.arena.allocate((len(filled), layout.size), "uint8")
        books.address[:] = locked
        books.address[filled] = slots.data_ptr() + layout.size * np.arange(len(filled))
        books.loaded[books.address != 0] = page.parts
        store.rate(page)
        kit.driver.follow(store.send(filled, books.address[filled], kit.driver.mark()))
        if store.paged:
            store.paged.load()
        if layout not in self._shares:
            self._shares[layout] = kit.place(np.full(orders.BUCKETS, 0.5, np.float32))
        number = self.small_steps.mailbox.host.add_layer(store.bank)
        most_slots = len(share.on_host) if share.borrows else share.slots
        layer = CachedLayer(
            kind, store, page, number, self._shares[layout], most_slots, share.slots
        )
        if self.layers:
            self.layers[-1].following = layer
        self.layers.append(layer)
        return layer

    def settle(self, kv: list[torch.Tensor]) -> None:
        """After loading. Experts are pinned last, since a refusal can spoil later attempts."""
        if self._settled == len(self.layers):
            return
        self._ledger.borrow()
        for layer in self.layers[self._settled :]:
            layer.store.pin()
            pinned = layer.store.pinned
            layer.page.host.role[pinned] = PINNED.value + np.arange(len(pinned))
        if not self._settled:
            region = self._kit.workspace.region
            if region is not None:
                self._large_steps.streamer.link_speed = self._kit.ring.speed(region)
            self._loans["workspace"] = Loan([] if region is None else [region], self.layers)
            self._loans["kv"] = Loan(kv, self.layers)
        self._settled = len(self.layers)
        self._ledger.give_back()  # large steps read the roles in VRAM too

    def begin_large_step(self, trace: Trace, tokens: int) -> None:
        if not trace.streams:
            trace.streams = True
            trace.on_host(self._ledger.borrow)
            self._large_steps.begin(trace, self.layers, tokens)

    def mix(
        self,
        trace: Trace,
        layer: CachedLayer,
        work: Mixture,
        routes: bool,
        meanwhile: Callable[[], None],
    ) -> None:
        if len(work.out) > SMALL_STEP:
            self.begin_large_step(trace, len(work.out))
            self._large_steps.mix(trace, layer, work, meanwhile)
            return
        if trace.streams:  # a large step's last layer, which has few rows
            trace.on_host(self._ledger.give_back)
        self.small_steps.mix(trace, layer, work, routes, meanwhile)

    def prepare(self, trace: Trace) -> None:
        """Take back from the cache the working memory that the trace is about to use."""
        if trace.mailbox and not trace.streams:
            self._small_extent = max(self._small_extent, trace.extent)
            self._lend_beyond(self._small_extent)
            self._steps += 1
            if self._steps % _RESTOCK_STEPS == 0:
                self._restock()
            self._ledger.give_back()
        elif trace.extent > self._loans["workspace"].extent:
            self._lend_beyond(trace.extent)

    def claim_kv(self, pages: int) -> None:
        loan = self._loans["kv"]
        if loan.changes_at(pages):
            self._ledger.borrow()
            # Attention reads whole pages, and would take a NaN from what it then ignores.
            self._kit.driver.launch([rows.clear(memory) for memory in loan.move_to(pages)])

    def counts(self) -> ExpertCounts:
        """Between steps."""
        stream = self._kit.stream
        stream.wait(stream.driver.send(self.small_steps.counters, torch.from_numpy(self._counts)))
        uses, hits, fetched, foreseen, computed, *clocks = self._counts[::2].tolist()
        total, link, wait = (nanoseconds / 1e9 for nanoseconds in clocks)
        cpu = self.small_steps.mailbox.host.busy_seconds
        return ExpertCounts(uses, hits, fetched, foreseen, computed, total, link, wait, cpu)

    def _lend_beyond(self, extent: int) -> None:
        loan = self._loans["workspace"]
        if loan.changes_at(extent):
            self._ledger.borrow()
            loan.move_to(extent)

    def _restock(self) -> None:
        driver = self._kit.driver
        for layer in self.layers:
            if layer.store.all_pinned or not layer.slots:
                continue
            self._ledger.borrow()
            page, slow = layer.page, layer.page.host.slow
            wanted = np.flatnonzero(page.missing & ~layer.pinned & (slow > _RESTOCK_MARGIN))
            best = wanted[np.argsort(-slow[wanted])[:_RESTOCK_EXPERTS]]
            if len(best) and len(kept := page.admit(best, slow, _RESTOCK_MARGIN)):
                driver.follow(layer.store.send(kept, page.host.address[kept], None))
            layer.store.rate(page)
