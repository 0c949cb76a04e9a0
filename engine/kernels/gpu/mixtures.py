"""Mixtures of experts on a GPU: all in VRAM, or cached from RAM."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import torch

from engine.kernels.gpu import experts, routers
from engine.kernels.gpu.cache.cache import ExpertCache
from engine.kernels.gpu.cache.layer import CachedLayer
from engine.kernels.gpu.experts import ExpertType, Mixture
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.operands import Operand
from engine.kernels.gpu.routers import Router
from engine.kernels.gpu.routing import Gate, route
from engine.kernels.gpu.tiles import Tuning
from engine.kernels.gpu.trellis.experts import grouping, small_step
from engine.kernels.gpu.waits import Trace
from engine.kernels.ops import SMALL_STEP, ExpertShare, ExpertWeights, Gating, Routing
from engine.weights import StoredTensor


@dataclass(frozen=True)
class FixedLayer:
    """Its experts are in VRAM, or are another rank's."""

    kind: ExpertType
    table: torch.Tensor
    waves: torch.Tensor  # 1 for those that are here
    count: int

    def launches(
        self, tuning: Tuning, workspace: Workspace, work: Mixture, every_size: bool = False
    ) -> list[Launch]:
        """With `every_size`, also empty ones of the kernels that other large steps need."""
        kind = self.kind
        if len(work.out) <= SMALL_STEP:
            inner = experts.inner_operand(workspace, kind, len(work.out))
            if kind.kinds[0].trellis:
                gating, adding = small_step(workspace, kind, self.table, work, inner)
                return gating + adding
            return [
                experts.gated(tuning, kind, self.table, work, inner),
                experts.down(tuning, workspace, kind, self.table, work, inner),
            ]
        counts = workspace.array("gpu.group_counts", (kind.layout.experts,), "int32")
        grouped, pairs = (
            grouping(kind)(tuning, workspace, kind, work, counts),
            work.routing.experts.numel(),
        )
        each = pairs / kind.layout.experts
        # The most tiles that any routing can need, since the host never learns this one.
        tiles = min(pairs, pairs // grouped.tile_tokens(each) + self.count)
        wave = grouped.wave(self.table, self.waves, 1, each, tiles)
        others = grouped.every_wave(self.table, self.waves) if every_size else []
        return [grouped.sort(), *wave, grouped.combine(self.waves), *others]


ExpertBank: TypeAlias = FixedLayer | CachedLayer


class Mixtures:
    def __init__(self, kit: Kit) -> None:
        self._kit = kit
        self.cache: ExpertCache | None = None
        self.loads_head = False  # whether the layers still to come are a prediction head's
        # The routing that the next mixture's planning kernel is to fill in.
        self._unrouted: Routing | None = None
        self._router_input: Operand | None = None
        self._cpu_defers = False
        self._compiled: set[object] = set()

    def add_layer(self, weights: ExpertWeights, top_k: int, share: ExpertShare) -> ExpertBank:
        kit, kind = self._kit, ExpertType.of(weights, top_k, self._kit)
        layout, table = kind.layout, np.zeros(weights.count, np.int64)
        slots = kit.arena.allocate((len(share.held), layout.size), "uint8")
        table[share.held] = slots.data_ptr() + layout.size * np.arange(len(slots))
        projections = list(
            zip(layout.offsets, (weights.gate, weights.up, weights.down), strict=True)
        )
        kit.load([(int(table[e]) + at, each[e]) for e in share.held for at, each in projections])
        if not share.on_host:
            return FixedLayer(kind, kit.place(table), kit.place(np.sign(table)), len(share.held))
        self.cache = self.cache or ExpertCache(kit, layout)
        layer = self.cache.add_layer(weights, kind, share, table)
        layer.drafts = self.loads_head
        return layer

    def add_router(
        self, stored: StoredTensor, gating: Gating, layer: ExpertBank, bias: torch.Tensor | None
    ) -> Router:
        layout = layer.kind.layout
        router = Router(
            self._kit.matrix(stored), gating, Gate.of(gating, layout.experts, layout.top_k), bias
        )
        if isinstance(layer, CachedLayer):
            layer.router = router
        return router

    def route(
        self,
        trace: Trace,
        router: Router,
        layer: ExpertBank,
        x: Operand,
        out: Routing,
    ) -> None:
        tokens, kit, self._router_input = len(out.experts), self._kit, x
        if isinstance(layer, CachedLayer) and tokens <= SMALL_STEP:
            self._unrouted = out
            return
        logits = kit.workspace.buffer("gpu.logits0", tokens, layer.kind.layout.experts)
        trace.add(
            routers.logits(kit.tuning, x, [router], [logits]), route(logits, router.gating, out)
        )

    def mix(
        self,
        trace: Trace,
        layer: ExpertBank,
        work: Mixture,
        meanwhile: Callable[[], None],
    ) -> None:
        cached = isinstance(layer, CachedLayer)
        if work.deferral.collects and cached != self._cpu_defers:
            raise ValueError(
                "experts can be deferred only among cached layers, or among fixed ones"
            )
        routes, self._unrouted, self._cpu_defers = self._unrouted is work.routing, None, cached
        work, self._router_input = replace(work, router_input=self._router_input), None
        if isinstance(layer, CachedLayer):
            assert self.cache
            self.cache.mix(trace, layer, work, routes, meanwhile)
            return
        if layer.count:
            kit, key = self._kit, (layer.kind.layout, layer.kind.kinds, len(work.out) > SMALL_STEP)
            trace.add(*layer.launches(kit.tuning, kit.workspace, work, key not in self._compiled))
            self._compiled.add(key)
        meanwhile()
