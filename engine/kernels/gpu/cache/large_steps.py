"""The launches of a cached layer in a large step, and the places at which the host takes over."""

import math
from collections.abc import Callable
from functools import partial

import torch

from engine.kernels.gpu import grouped, routers
from engine.kernels.gpu.cache import policy
from engine.kernels.gpu.cache.layer import CachedLayer
from engine.kernels.gpu.cache.streaming import Streamer, Task
from engine.kernels.gpu.experts import Mixture, SlotLayout
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Launch
from engine.kernels.gpu.memory import round_up
from engine.kernels.gpu.routing import route
from engine.kernels.gpu.rows import copy
from engine.kernels.gpu.trellis.experts import grouping
from engine.kernels.gpu.waits import Trace
from engine.kernels.gpu.workspace import ring_bytes
from engine.kernels.ops import Routing


class LargeSteps:
    def __init__(self, kit: Kit, layout: SlotLayout) -> None:
        self._kit, self._layout = kit, layout
        shape = 3, round_up(layout.experts, 4)
        report, host = (
            kit.arena.allocate(shape, "int32"),
            kit.pinned.zeros(shape, "int32", "the expert cache"),
        )
        self._counts, recency, self._forecast = report[:, : layout.experts]
        self._recency = recency.view(torch.float32)
        self._send_report = copy(report, kit.pinned.alias(host, torch.int32), host.size)
        self.streamer = Streamer(kit, layout, host[:, : layout.experts])
        self._compiled: set[object] = set()
        self._previous: Task | None = None

    def begin(self, trace: Trace, layers: list[CachedLayer], tokens: int) -> None:
        slot = max(layer.kind.layout.size for layer in layers)
        size = ring_bytes(tokens, self._layout.hidden, slot, self._layout.experts)
        memory = self._kit.workspace.scratch("gpu.ring", (size + 16,), "uint8", lasting=True)
        self._previous = None
        trace.on_host(partial(self.streamer.open, memory.data_ptr(), size, layers[0], tokens))

    def mix(
        self, trace: Trace, layer: CachedLayer, work: Mixture, meanwhile: Callable[[], None]
    ) -> None:
        kit, streamer = self._kit, self.streamer
        pairs = grouping(layer.kind)(kit.tuning, kit.workspace, layer.kind, work, self._counts)
        # The last layer may run on few rows or none, and no copy may outlast the step.
        task = Task(layer, work, pairs, bool(layer.following and layer.following.following))
        if self._previous:
            self._previous.looks_ahead = True
        self._previous = task
        trace.add(pairs.sort(self._recency, math.log2(policy.SLOW_FADE)))
        if layer.foreseeable:
            trace.add(*self._foresee(layer.foreseeable, work))
        trace.add(self._send_report)
        trace.on_host(partial(streamer.note_routed, task))
        meanwhile()
        trace.on_host(partial(streamer.serve, task))
        trace.on_host(partial(streamer.finish, task))
        trace.add(pairs.combine(layer.page.device.role))
        if (layer.kind.layout, layer.kind.kinds) not in self._compiled:
            self._compiled.add((layer.kind.layout, layer.kind.kinds))
            trace.add(*(each._replace(grid=(0,)) for each in self._hosts_launches(task)))

    def _foresee(self, layer: CachedLayer, work: Mixture) -> list[Launch]:
        assert layer.router
        buffer, (tokens, top_k) = self._kit.workspace.buffer, work.routing.experts.shape
        logits = buffer("gpu.logits0", tokens, self._layout.experts)
        routing = Routing(
            buffer("gpu.foreseen_experts", tokens, top_k, "int32"),
            buffer("gpu.foreseen_weights", tokens, top_k),
        )
        return [
            routers.logits(self._kit.tuning, work.router_input or work.x, [layer.router], [logits]),
            route(logits, layer.router.gating, routing),
            grouped.count(routing.experts, self._forecast),
        ]

    def _hosts_launches(self, task: Task) -> list[Launch]:
        """One of each kind, to compile with the first step whether it needs them or not."""
        listing = self.streamer.listing
        return [
            listing.upload,
            listing.keep(1, task.layer.kind.layout.size),
            *task.grouped.every_wave(listing.table, listing.waves),
            *self.streamer.cpu.crossings(task.work, task.grouped, listing.waves, 0),
        ]
