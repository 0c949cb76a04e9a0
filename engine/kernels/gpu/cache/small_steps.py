"""The launches of a cached layer in a small step. The host only serves the mailbox."""

from collections.abc import Callable

import torch

from engine.formats import TRELLIS_BLOCK
from engine.kernels.gpu import experts, routers
from engine.kernels.gpu.cache import fetching, orders
from engine.kernels.gpu.cache.layer import CachedLayer
from engine.kernels.gpu.cache.orders import Desk
from engine.kernels.gpu.cache.planning import Outlook, plan_kernel
from engine.kernels.gpu.cache.requests import Mailbox
from engine.kernels.gpu.experts import Mixture, SlotLayout
from engine.kernels.gpu.kit import Kit
from engine.kernels.gpu.launch import Alias, Launch, launch
from engine.kernels.gpu.operands import Operand
from engine.kernels.gpu.order import Aside, Joining
from engine.kernels.gpu.routing import Gate
from engine.kernels.gpu.tiles import ceil_div
from engine.kernels.gpu.trellis.experts import small_step
from engine.kernels.gpu.waits import Trace
from engine.kernels.gpu.workspace import SPARE_SLOTS
from engine.kernels.ops import SMALL_STEP, Gating

# Enough programs to fill the link. More would only delay the mailbox's traffic.
FETCHERS, ERRAND_RUNNERS, FETCH_WARPS = 16, 16, 8


class SmallSteps:
    def __init__(self, kit: Kit, layout: SlotLayout) -> None:
        self._kit = kit
        self.mailbox = Mailbox(kit.cpu, layout, kit.spins)
        self.counters = kit.arena.allocate((orders.COUNTER_WORDS,), "int64")
        words = orders.FIRST_JOB.value + 4 * SMALL_STEP * layout.top_k
        self._order = kit.arena.allocate((words,), "int64")

    def mix(
        self,
        trace: Trace,
        layer: CachedLayer,
        work: Mixture,
        routes: bool,
        meanwhile: Callable[[], None],
    ) -> None:
        """With `routes`, the layer's router first fills in the routing."""
        kit, kind, mailbox = self._kit, layer.kind, self.mailbox
        table = kit.workspace.array("gpu.expert_table", (kind.layout.experts,), "int64")
        desk = Desk(self._order, table, layer.shares, self.counters)
        upcoming = layer.foreseeable if routes else None
        if upcoming and not upcoming.store.pinned:
            upcoming = None
        inner = experts.inner_operand(kit.workspace, kind, len(work.out))
        trace.add(*self._plan(layer, upcoming, desk, work, routes))
        trace.add(self._fetch(layer, desk, work, trace.allowance))
        clock = self.counters[orders.EXPERT_TIME.value :]
        fetching_downs = self._gated(layer, desk, work, inner, trace.will_spin)
        if kind.kinds[0].trellis:
            # Bands of a split expert that have not arrived give nonsense, which `collect` replaces.
            gating, adding = small_step(kit.workspace, kind, table, work, inner, clock)
            turn, multiply, activate = (each.in_order() for each in gating)
            trace.add(Joining(*turn), Aside(*fetching_downs), multiply, Joining(*activate))
        else:
            adding = [experts.down(kit.tuning, kit.workspace, kind, table, work, inner, clock)]
            trace.add(Joining(*fetching_downs))
        errands = [Aside(*self._errand(upcoming))] if upcoming else []
        # A graph that ends at the wait would wait for the errand too.
        trace.add(*(errands if trace.will_spin else ()))
        meanwhile()
        trace.await_reply(mailbox)
        trace.add(*(() if trace.will_spin else errands))
        trace.add(
            mailbox.collect(desk, work.routing.experts, inner, work.out, trace.will_spin), *adding
        )

    def _plan(
        self,
        layer: CachedLayer,
        upcoming: CachedLayer | None,
        desk: Desk,
        work: Mixture,
        routes: bool,
    ) -> list[Launch]:
        workspace, layout, tokens = self._kit.workspace, layer.kind.layout, len(work.out)
        layers = [layer, upcoming] if upcoming else [layer]
        used = [each.router for each in layers if routes and each.router]
        logits = [
            workspace.buffer(f"gpu.logits{i}", tokens, layout.experts) for i in range(len(used))
        ]
        outlooks = [
            Outlook(each.page.device, rows, router.gating.bias)
            for each, rows, router in zip(layers, logits, used, strict=False)
        ] or [Outlook(layer.page.device, None, None)]
        spare = workspace.scratch("gpu.spare_slots", (SPARE_SLOTS * layout.size + 16,), "uint8")
        deferral = work.deferral
        plan = launch(
            plan_kernel,
            (len(layers),),
            *(outlooks[0], outlooks[-1], desk, work.routing.experts, work.routing.weights),
            *(spare, layout.size, tokens, layout.top_k - deferral.choices),
            int(deferral.choices > 0 or deferral.collects),
            PARTS=layer.page.parts,
            BAND=TRELLIS_BLOCK if layout.scale_bytes else 1,
            GATE=used[0].gate if used else Gate.of(Gating(True), layout.experts, layout.top_k),
            warps=1,
            fused=False,
            early=True,
        )
        x = work.router_input or work.x
        return [routers.logits(self._kit.tuning, x, used, logits), plan] if used else [plan]

    def _source(self, layer: CachedLayer) -> Alias | torch.Tensor:
        """With nothing pinned there are no fetches, and any pointer will do."""
        return layer.store.alias or self.mailbox.link.memory

    def _fetch(self, layer: CachedLayer, desk: Desk, work: Mixture, seconds: float) -> Launch:
        mailbox, routing, deferral = self.mailbox, work.routing, work.deferral
        return launch(
            fetching.fetch_kernel,
            (1 + FETCHERS,),
            *(desk, self._source(layer), mailbox.link, work.x.floats),
            *(routing.experts, routing.weights, layer.number, len(work.out)),
            *(deferral.choices, int(deferral.collects), float(work.scale), round(seconds * 1e6)),
            LAYOUT=layer.kind.layout,
            BOX=mailbox.box,
            REQUEST=mailbox.request,
            early=True,
            warps=FETCH_WARPS,
        )

    def _gated(
        self, layer: CachedLayer, desk: Desk, work: Mixture, inner: Operand, spins: bool
    ) -> Launch:
        kind, routed = layer.kind, work.routing.experts
        tile = self._kit.tuning.gated(1, kind.kinds[0])
        tiles = 0 if kind.kinds[0].trellis else ceil_div(kind.layout.inner, tile.rows)
        return launch(
            fetching.fetching_gated_kernel,
            (FETCHERS + tiles * routed.numel(),),
            *(desk, self._source(layer), self.mailbox.link),
            *(work.x, kind.codebooks[:2], kind.vectors, routed, inner),
            LAYOUT=kind.layout,
            BOX=self.mailbox.box,
            FETCHERS=FETCHERS,
            BEGINS_WAITING=not spins,
            TYPES=kind.kinds[:2],
            **tile.options,
        )

    def _errand(self, layer: CachedLayer) -> Launch:
        return launch(
            fetching.errand_kernel,
            (ERRAND_RUNNERS,),
            *(layer.page.device.errands, self._source(layer)),
            LAYOUT=layer.kind.layout,
            warps=FETCH_WARPS,
        )
