"""The host's work during a large step: it reads each layer's routing, and gets its misses run."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from engine.kernels.gpu.cache import policy
from engine.kernels.gpu.cache.cpu_pairs import CPU_WAVE, CpuPairs
from engine.kernels.gpu.cache.division import CpuCosts, LinkCosts, divide
from engine.kernels.gpu.cache.layer import CachedLayer
from engine.kernels.gpu.cache.listing import Listing
from engine.kernels.gpu.cache.ring import Ring
from engine.kernels.gpu.driver import Mark
from engine.kernels.gpu.experts import Mixture, SlotLayout
from engine.kernels.gpu.grouped import Grouped
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Launch

# Of what a forecast gives to the link, this much starts early. The rest is too uncertain.
_TRUSTED = 0.6
# With so many pairs for each expert, a step needs most experts whatever its routing.
_DENSE_PAIRS = 32


@dataclass
class Task:
    """One layer of a step."""

    layer: CachedLayer
    work: Mixture
    grouped: Grouped
    looks_ahead: bool  # whether the next layer is known to be streamed too
    reported: Mark | None = None
    forecast: np.ndarray | None = None
    await_cpu: Callable[[], None] | None = None
    scatter: Launch | None = None


def _page_in(task: Task, experts: np.ndarray) -> None:
    """Start the disk on these, and then on what the next layer will probably miss."""
    if paged := task.layer.store.paged:
        paged.want(experts)
    following = task.layer.foreseeable if task.looks_ahead else None
    if following and following.store.paged and task.forecast is not None:
        following.store.paged.guess(np.flatnonzero(following.page.missing & (task.forecast > 0)))


class Streamer:
    """For each layer in turn: `note_routed`, `serve`, `finish`.

    `report` is pinned: each expert's count, its recency, and a forecast of its next layer's count.
    """

    def __init__(self, kit: Kit, layout: SlotLayout, report: np.ndarray) -> None:
        self._kit, self._report = kit, report
        self.cpu, self.listing = CpuPairs(kit, layout), Listing(kit, layout.experts)
        self._costs: dict[SlotLayout, CpuCosts] = {}
        self._ring: Ring
        self.link_speed = 25e9  # bytes a second, until it is timed

    def open(self, address: int, size: int, first: CachedLayer, tokens: int) -> None:
        """Begin a step, with this VRAM for its ring."""
        self._ring, layout = Ring(self._kit.driver, address, size), first.kind.layout
        each = tokens * layout.top_k // layout.experts
        if each >= _DENSE_PAIRS and first.following:
            values = first.page.values + 1e-3
            self._run_ahead(first, np.ceil(each * values / values.mean()).astype(np.int32))

    def note_routed(self, task: Task) -> None:
        task.reported = self._kit.driver.mark()

    def serve(self, task: Task) -> None:
        """Start the CPU, and queue all the GPU's copies and products."""
        kit, ring, layer = self._kit, self._ring, task.layer
        assert task.reported
        while not task.reported() and ring.send_one(may_stage=True):
            pass
        kit.stream.wait(task.reported)
        ring.drop_unsent()
        counts, recency, task.forecast = self._report.copy()
        missing = layer.page.missing
        for wave in ring.waves:
            missing[wave.experts] = False
        on_cpu, streamed = self._divide(layer, counts, missing, ring.experts_under_way())
        _page_in(task, np.concatenate([streamed, on_cpu]))
        # The cached experts join a wave that is on its way already, or else go first and alone.
        first_wave = 1 if ring.waves else 2
        # The pool stages before it computes, and the link then has the pinned ones to go on with.
        self._enqueue(layer, streamed, staged_first=True)
        self._write_listing(task, counts, recency.view(np.float32), on_cpu, first_wave)
        kit.driver.launch([self.listing.upload])
        gathered = self._gather(task, int(counts[on_cpu].sum()))
        for number in range(1, first_wave + len(ring.waves)):
            if gathered and not ring.has_unstaged:
                task.await_cpu = self.cpu.start(
                    layer, on_cpu, counts, gathered, self._costs_of(layer)
                )
                gathered = None
            self._run_wave(task, counts, number, in_ring=number >= first_wave)

    def finish(self, task: Task) -> None:
        """Start on the next layer's copies, and wait for the CPU."""
        if task.looks_ahead and task.layer.foreseeable and task.forecast is not None:
            self._run_ahead(task.layer.foreseeable, task.forecast)
        if task.await_cpu and task.scatter:
            task.await_cpu()
            self._kit.driver.launch([task.scatter])

    def _costs_of(self, layer: CachedLayer) -> CpuCosts:
        layout = layer.kind.layout
        if layout not in self._costs:
            self._costs[layout] = CpuCosts(layout.size, 3 * layout.inner * layout.hidden)
        return self._costs[layout]

    def _divide(
        self, layer: CachedLayer, counts: np.ndarray, missing: np.ndarray, waiting: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        layout, experts = layer.kind.layout, np.flatnonzero(missing & (counts > 0))
        each, row = layout.size / self.link_speed, 4 * layout.hidden / self.link_speed
        link = LinkCosts(each, row, self.cpu.capacity)
        return divide(experts, counts, layer.pinned, self._costs_of(layer), link, waiting * each)

    def _enqueue(self, layer: CachedLayer, experts: np.ndarray, staged_first: bool) -> None:
        pinned = layer.pinned[experts]
        for staged in (staged_first, not staged_first):
            self._ring.add(layer, experts[pinned != staged], self._costs_of(layer), staged)
        self._ring.send_all(may_stage=False)

    def _run_ahead(self, layer: CachedLayer, counts: np.ndarray) -> None:
        _, streamed = self._divide(layer, counts, layer.page.missing)
        self._enqueue(layer, streamed[: int(_TRUSTED * len(streamed))], staged_first=False)

    def _write_listing(
        self,
        task: Task,
        counts: np.ndarray,
        recency: np.ndarray,
        on_cpu: np.ndarray,
        first_wave: int,
    ) -> None:
        """Also warm the cache: streamed experts that the prompt made more valuable get slots."""
        page, (table, waves, slots) = task.layer.page, self.listing.host
        cached = page.whole
        table[:], waves[:], slots[:] = page.host.address, cached, 0
        waves[on_cpu] = CPU_WAVE.value
        for number, wave in enumerate(self._ring.waves, first_wave):
            table[wave.experts], waves[wave.experts] = wave.addresses, number
        average = policy.after_prompt(page.host.slow, counts, recency, len(task.work.out))
        page.host.fast[:] = page.host.slow[:] = average
        kept = page.admit(np.flatnonzero((waves > 0) & ~cached), average)
        slots[kept] = page.host.address[kept]
        task.layer.store.rate(page)

    def _gather(self, task: Task, rows: int) -> Mark | None:
        if not rows:
            return None
        gather, task.scatter = self.cpu.crossings(task.work, task.grouped, self.listing.waves, rows)
        self._kit.driver.launch([gather])
        return self._kit.driver.mark()

    def _run_wave(self, task: Task, counts: np.ndarray, number: int, in_ring: bool) -> None:
        driver, ring, listing = self._kit.driver, self._ring, self.listing
        _, numbers, slots = listing.host
        launches, members = [], numbers == number
        if len(used := counts[members & (counts > 0)]):
            each = int(used.sum()) / len(used)
            tiles = int((-(-used // task.grouped.tile_tokens(each))).sum())
            launches = task.grouped.wave(listing.table, listing.waves, number, each, tiles)
        if slots[members].any():
            launches.append(listing.keep(number, task.layer.kind.layout.size))
        if in_ring:
            assert ring.waves[0].arrived
            driver.follow(ring.waves[0].arrived)
        driver.launch(launches)
        if in_ring:
            ring.release_first()
        ring.send_all(may_stage=True)
