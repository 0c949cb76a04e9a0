"""How RAM is spent when the experts exceed it: on a cache of them, which the disk fills."""

from engine.kernels.paging import LEAST_SLOTS
from engine.layers.decoder import Decoder
from engine.placement.footprint import all_expert_bytes
from engine.placement.gpu_share import LONG_STEPS
from engine.placement.layout import Layout
from engine.placement.machine import Machine
from engine.placement.pinning import MARGIN_BYTES, pin_at_most
from engine.placement.request import MIN_STEP_TOKENS, Request
from engine.placement.sizes import GIB, MIB
from engine.weights import Recoded

# Long steps read each expert fewer times in a prompt, and may take this share of the cache for it.
STEP_SHARE = 1 / 12
# Pinned experts never give way to better ones, so RAM and VRAM must hold this much of the rest.
LEAST_CACHED = 0.8


def spare_bytes(available: int) -> int:
    """What the cache leaves to the system, since it could otherwise be swapped out."""
    return min(max(available // 24, 320 * MIB), 4 * GIB)


def is_requantised(decoder: Decoder) -> bool:
    """Whether its experts are rounded anew when read, which is too slow to do on demand."""
    return any(
        isinstance(matrices[0].recipe, Recoded)
        for block in decoder.blocks
        if (experts := block.experts)
        for matrices in (experts.gate, experts.up, experts.down)
    )


def page_experts(layout: Layout, request: Request, machine: Machine) -> Layout | None:
    """None if there is no room for the least cache."""
    # The file cache gets no room, so dense weights must not depend on it.
    layout = layout.with_all(paged_share=0.0, copy_to_large_pages=True)
    if layout.cards:
        layout = layout.with_gpus(layout.ranks, locks_experts=False, pinned_bytes=0)
    room = _room(layout, machine)
    if room < least_cache(layout) or not layout.paged_bytes:
        return None
    if layout.cards:
        layout = pin_at_most(layout, machine, _worth_pinning(layout, room))
    elif request.step_tokens is None:
        usual, most = layout.team.plans[0].step_tokens, layout.team.plans[0].context
        longer = (layout.with_all(step_tokens=each) for each in LONG_STEPS if usual < each <= most)
        least = max(room * (1 - STEP_SHARE), least_cache(layout))
        layout = next((each for each in longer if _room(each, machine) >= least), layout)
    cache = _room(layout, machine) - layout.pinned_bytes
    share = min(1.0, cache / max(1, layout.paged_bytes))
    # Windows may back memory as it is allocated, and a card's KV and steps take no RAM to speak of.
    loans = {} if machine.windows or layout.cards else _loans(layout, 1 - share)
    return layout.with_all(paged_share=share, **loans)


def _loans(layout: Layout, most: float) -> dict[str, float]:
    ram, total = layout.ram, layout.paged_bytes
    kv = ram.kv - layout.with_all(context=1, kv_tokens=0).ram.kv
    steps = max(0, ram.workspace - layout.with_all(step_tokens=MIN_STEP_TOKENS).ram.workspace)
    kv_loan = min(most, kv / total)
    return {"kv_loan": kv_loan, "step_loan": min(most - kv_loan, steps / total)}


def least_cache(layout: Layout) -> int:
    sharing = len(layout.groups[0])
    return sum(
        min(LEAST_SLOTS * sharing, experts.count) * experts.bytes_each
        for block in layout.decoder.blocks
        if (experts := block.experts)
    )


def _room(layout: Layout, machine: Machine) -> int:
    memory = machine.memory
    limit = memory.available
    if memory.commit_available is not None:
        limit = min(limit, memory.commit_available - layout.vram_budget)
    return limit - spare_bytes(memory.available) - layout.ram.essential


def _worth_pinning(layout: Layout, room: int) -> int:
    total = layout.paged_bytes
    in_vram = sum(layout.vram(rank).experts for rank in layout.ranks)
    uncached = 1 - LEAST_CACHED + in_vram / all_expert_bytes(layout.decoder.blocks)
    # The cache can give RAM back to other programs, and pinned memory cannot.
    most = room - max(least_cache(layout), MARGIN_BYTES)
    return min(total - int((total - room) / uncached), most)
