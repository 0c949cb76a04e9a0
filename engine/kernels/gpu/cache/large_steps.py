"""A cached layer in a large step. The host reads the routing, and streams the missing experts."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from engine.kernels.gpu import grouped, routers
from engine.kernels.gpu.cache import policy
from engine.kernels.gpu.cache.cpu_pairs import CPU_WAVE, CpuPairs
from engine.kernels.gpu.cache.division import CpuCosts, LinkCosts, divide
from engine.kernels.gpu.cache.fetching import copy_vectors
from engine.kernels.gpu.cache.layer import CachedLayer
from engine.kernels.gpu.cache.ring import Ring
from engine.kernels.gpu.driver import Mark
from engine.kernels.gpu.experts import Mixture, SlotLayout
from engine.kernels.gpu.grouped import Grouped
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import round_up
from engine.kernels.gpu.routing import route
from engine.kernels.gpu.rows import copy
from engine.kernels.gpu.waits import Trace
from engine.kernels.gpu.workspace import ring_bytes
from engine.kernels.ops import Routing

_CACHED_WAVE = 1
_KEEPERS = 16  # programs for each expert
# Of what a forecast gives to the link, this much starts early. The rest is too uncertain.
_TRUSTED = 0.6


@triton.jit(do_not_specialize=["wave", "vectors"])
def keep_kernel(
    table: tl.tensor, waves: tl.tensor, wave: tl.tensor, slots: tl.tensor, vectors: tl.tensor
) -> None:
    """Copy those of a wave's experts that were given slots."""
    expert = tl.program_id(1)
    slot = tl.load(slots + expert)
    if (slot != 0) & (tl.load(waves + expert) == wave):
        copy_vectors(
            tl.load(table + expert), slot, 0, vectors, tl.program_id(0), tl.num_programs(0)
        )


@dataclass
class _Task:
    layer: CachedLayer
    work: Mixture
    grouped: Grouped
    # Whether the next layer is known to be streamed too.
    looks_ahead: bool = False
    reported: Mark | None = None
    forecast: np.ndarray | None = None
    # Waits for the CPU's results, and the launch that takes them.
    awaited: tuple[Callable[[], None], Launch] | None = None


class LargeSteps:
    def __init__(self, kit: Kit, layout: SlotLayout) -> None:
        self._kit = kit
        self._cpu = CpuPairs(kit, layout)
        shape = 3, round_up(layout.experts, 4)
        # Each expert's count, its recency, and a forecast of its count in the next layer.
        self._report = kit.arena.allocate(shape, "int32")
        self._host_report = kit.pinned.zeros(shape, "int32", "the expert cache")
        # Each expert's address, its wave, and the slot in which it is to stay.
        self._listing = kit.arena.allocate(shape, "int64")
        self._host_listing = kit.pinned.zeros(shape, "int64", "the expert cache")
        self._experts = layout.experts
        self._costs: dict[SlotLayout, CpuCosts] = {}
        self._compiled: set[object] = set()
        self._previous: _Task | None = None
        self._ring: Ring
        self.link_speed = 25e9  # bytes a second, until it is timed

    def begin(self, trace: Trace, layers: list[CachedLayer], tokens: int) -> None:
        layouts = [layer.kind.layout for layer in layers]
        size = ring_bytes(
            tokens, layouts[0].hidden, max(each.size for each in layouts), self._experts
        )
        memory = self._kit.workspace.scratch("gpu.ring", (size + 16,), "uint8", lasting=True)
        self._previous = None
        trace.on_host(partial(self._open, memory.data_ptr(), size, layers[0], tokens))

    def mix(
        self, trace: Trace, layer: CachedLayer, work: Mixture, meanwhile: Callable[[], None]
    ) -> None:
        kit, (counts, recency, forecast) = self._kit, self._report[:, : self._experts]
        task = _Task(layer, work, Grouped(kit.tuning, kit.workspace, layer.kind, work, counts))
        # The last layer may run on few rows or none, and no copy may outlast the step.
        task.looks_ahead = bool(layer.following and layer.following.following)
        if self._previous:
            self._previous.looks_ahead = True
        self._previous = task
        trace.add(task.grouped.sort(recency.view(torch.float32), float(np.log2(policy.SLOW_FADE))))
        if layer.foreseeable:
            trace.add(*self._forecast(layer.foreseeable, work, forecast))
        report = kit.pinned.alias(self._host_report, torch.int32)
        trace.add(copy(self._report, report, self._host_report.size))
        trace.on_host(lambda: setattr(task, "reported", kit.driver.mark()))
        meanwhile()
        trace.on_host(partial(self._serve, task))
        trace.on_host(partial(self._finish, task))
        trace.add(task.grouped.combine(layer.page.device.role))
        if (layer.kind.layout, layer.kind.kinds) not in self._compiled:
            self._compiled.add((layer.kind.layout, layer.kind.kinds))
            table, waves, _ = self._listing
            trace.add(
                *task.grouped.every_wave(table, waves), self._upload_listing()._replace(grid=(0,))
            )
            trace.add(*self._cpu.crossings(layer, work, task.grouped, waves, 0))
            trace.add(self._keep(layer, 0)._replace(grid=(0,)))

    def _forecast(self, layer: CachedLayer, work: Mixture, counts: torch.Tensor) -> list[Launch]:
        assert layer.router
        buffer, (tokens, top_k) = self._kit.workspace.buffer, work.routing.experts.shape
        logits = buffer("gpu.logits0", tokens, self._experts)
        routing = Routing(
            buffer("gpu.foreseen_experts", tokens, top_k, "int32"),
            buffer("gpu.foreseen_weights", tokens, top_k),
        )
        return [
            routers.logits(self._kit.tuning, work.x, [layer.router], [logits]),
            route(logits, layer.router.gating, routing),
            grouped.count(routing.experts, counts),
        ]

    def _upload_listing(self) -> Launch:
        source = self._kit.pinned.alias(self._host_listing, torch.int32)
        return copy(source, self._listing, 2 * self._host_listing.size)

    def _keep(self, layer: CachedLayer, wave: int) -> Launch:
        table, waves, slots = self._listing
        grid, vectors = (_KEEPERS, self._experts), layer.kind.layout.size // 16
        return launch(keep_kernel, grid, table, waves, wave, slots, vectors, warps=8)

    # The rest runs during the step.

    def _open(self, address: int, size: int, first: CachedLayer, tokens: int) -> None:
        self._ring = Ring(self._kit.driver, address, size)
        # Before any routing is known, only a long step is sure enough to need most experts.
        each = tokens * first.kind.layout.top_k // self._experts
        if each >= 32 and first.following:
            values = first.page.values + 1e-3
            self._run_ahead(first, np.ceil(each * values / values.mean()).astype(np.int32))
            while self._ring.send_one(may_stage=False):
                pass

    def _divide(
        self, layer: CachedLayer, counts: np.ndarray, missing: np.ndarray, waiting: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        layout = layer.kind.layout
        if layout not in self._costs:
            self._costs[layout] = CpuCosts(layout.size, 3 * layout.inner * layout.hidden)
        each, row = layout.size / self.link_speed, 4 * layout.hidden / self.link_speed
        link, experts = (
            LinkCosts(each, row, self._cpu.capacity),
            np.flatnonzero(missing & (counts > 0)),
        )
        return divide(experts, counts, layer.pinned, self._costs[layout], link, waiting * each)

    def _enqueue(self, layer: CachedLayer, experts: np.ndarray, staged_first: bool) -> None:
        for staged in (staged_first, not staged_first):
            chosen = experts[layer.pinned[experts] != staged]
            self._ring.add(layer, chosen, self._costs[layer.kind.layout], staged)

    def _run_ahead(self, layer: CachedLayer, counts: np.ndarray) -> None:
        _, streamed = self._divide(layer, counts, layer.page.missing)
        self._enqueue(layer, streamed[: int(_TRUSTED * len(streamed))], staged_first=False)

    def _serve(self, task: _Task) -> None:
        kit, ring, layer = self._kit, self._ring, task.layer
        assert task.reported
        while not task.reported() and ring.send_one(may_stage=True):
            pass
        kit.stream.wait(task.reported)
        ring.drop_unsent()
        counts, recency, forecast = self._host_report[:, : self._experts].copy()
        missing = layer.page.missing
        for wave in ring.waves:
            missing[wave.experts] = False
        on_cpu, streamed = self._divide(layer, counts, missing, ring.experts_under_way())
        # The pool stages before it computes, and the link then has the pinned ones to go on with.
        self._enqueue(layer, streamed, staged_first=True)
        while ring.send_one(may_stage=False):
            pass
        self._write_listing(task, counts, recency.view(np.float32), on_cpu)
        rows = int(counts[on_cpu].sum())
        gather, scatter = self._cpu.crossings(
            layer, task.work, task.grouped, self._listing[1], rows
        )
        kit.driver.launch([self._upload_listing(), gather][: 2 if rows else 1])
        start_cpu = partial(
            self._cpu.start,
            layer,
            on_cpu,
            counts,
            kit.driver.mark(),
            self._costs[layer.kind.layout],
        )
        await_cpu = self._run_waves(task, counts, start_cpu if rows else None)
        task.forecast, task.awaited = forecast, (await_cpu, scatter) if await_cpu else None

    def _finish(self, task: _Task) -> None:
        if task.looks_ahead and task.layer.foreseeable and task.forecast is not None:
            self._run_ahead(task.layer.foreseeable, task.forecast)
            while self._ring.send_one(may_stage=False):
                pass
        if task.awaited:
            await_cpu, scatter = task.awaited
            await_cpu()
            self._kit.driver.launch([scatter])

    def _write_listing(
        self, task: _Task, counts: np.ndarray, recency: np.ndarray, on_cpu: np.ndarray
    ) -> None:
        """Also warm the cache: streamed experts that the prompt made more valuable get slots."""
        page, (table, waves, slots) = task.layer.page, self._host_listing[:, : self._experts]
        table[:], waves[:], slots[:] = page.host.address, page.whole * _CACHED_WAVE, 0
        waves[on_cpu] = CPU_WAVE.value
        for number, wave in enumerate(self._ring.waves, _CACHED_WAVE + 1):
            table[wave.experts], waves[wave.experts] = wave.addresses, number
        average = policy.after_prompt(page.host.slow, counts, recency, len(task.work.out))
        page.host.fast[:] = page.host.slow[:] = average
        kept = page.admit(np.flatnonzero(waves > _CACHED_WAVE), average)
        slots[kept] = page.host.address[kept]

    def _run_waves(
        self, task: _Task, counts: np.ndarray, start_cpu: Callable[[], Callable[[], None]] | None
    ) -> Callable[[], None] | None:
        driver, ring, (table, waves, _) = self._kit.driver, self._ring, self._listing
        _, numbers, slots = self._host_listing[:, : self._experts]
        await_cpu = None
        for number in range(_CACHED_WAVE, _CACHED_WAVE + len(ring.waves) + 1):
            if start_cpu and not any(wave.staged and not wave.arrived for wave in ring.waves):
                await_cpu, start_cpu = start_cpu(), None
            launches, members = [], numbers == number
            if len(used := counts[members & (counts > 0)]):
                each = float(used.mean())
                tiles = int((-(-used // task.grouped.tile_tokens(each))).sum())
                launches = task.grouped.wave(table, waves, number, each, tiles)
            if number > _CACHED_WAVE:
                assert ring.waves[0].arrived
                driver.follow(ring.waves[0].arrived)
                launches += [self._keep(task.layer, number)] if slots[members].any() else []
            driver.launch(launches)
            if number > _CACHED_WAVE:
                ring.release_first()
            while ring.send_one(may_stage=True):
                pass
        return start_cpu() if start_cpu else await_cpu
