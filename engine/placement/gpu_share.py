"""Fill the cards' budgets: the head, dense blocks with their KV, the workspace, then experts."""

import heapq
from bisect import bisect_left
from typing import NamedTuple

from engine.kernels.ops import PAGE_TOKENS
from engine.placement.footprint import all_expert_bytes
from engine.placement.layout import Layout
from engine.placement.proportions import divide_within
from engine.placement.request import Request
from engine.placement.sizes import MIB

# Longer steps move each expert over the link fewer times in a long prompt.
LONG_STEPS = (8192, 4096, 2048, 1024)
# The most pinned RAM for the hidden states of a step, which ranks also exchange.
EXCHANGE_BYTES = 768 * MIB
# Sliding layers need KV for all of a step. A cache does not get that back, so it has a limit.
WINDOW_SHARE = 1 / 8
# The driver's unit. The workspace's size allows for rounding down to it.
VRAM_PAGE = 2 * MIB


class _Layer(NamedTuple):
    block: int
    most: int  # experts that may be in VRAM
    size: int  # of one


def fill_cards(layout: Layout, request: Request, pin_limit: int | None) -> Layout | None:
    """Keep on the cards what fits of a new layout. None if one cannot take even one block."""
    for group in layout.groups:
        if not _holds_all_experts(layout, group, request.gpu_experts):
            borrows = request.gpu_experts is None
            layout = layout.with_gpus(group, caches=True, locks_experts=True, borrows_slots=borrows)
        first_block = _first_block(layout, group)
        if first_block is None:
            return None
        layout = layout.with_gpus(group, first_block=first_block)
    layout = _lengthen_steps(layout, request, pin_limit)
    for group in layout.groups:
        layout = _deal_experts(layout, group, request.gpu_experts)
    for rank in layout.ranks:
        used = layout.vram(rank)
        arena = (used.total - used.overhead) // VRAM_PAGE * VRAM_PAGE
        layout = layout.with_gpus(
            [rank], arena_bytes=arena, transient_bytes=layout.transient_bytes(rank)
        )
    return layout


def _first_block(layout: Layout, group: range) -> int | None:
    def fits_from(block: int) -> bool:
        tried = layout.with_gpus(group, first_block=block)
        return all(tried.room(rank) >= 0 for rank in group)

    entries = layout.parts[group[0]].entry_blocks
    first = 0 if fits_from(0) else bisect_left(entries, True, key=fits_from)
    return entries[first] if first < len(entries) else None


def _holds_all_experts(layout: Layout, group: range, limit: int | None) -> bool:
    if min(map(layout.room, group)) < 0:
        return not all_expert_bytes(layout.on_gpu(group[0]))
    dealt = _deal_experts(layout, group, limit)
    held = sum(dealt.vram(rank).experts for rank in group)
    return held == all_expert_bytes(layout.on_gpu(group[0]))


def _lengthen_steps(layout: Layout, request: Request, pin_limit: int | None) -> Layout:
    """A cache has their working memory between prompts, so it loses nothing to them."""

    def fits(longer: Layout) -> bool:
        growth = sum(longer.vram(rank).kv - layout.vram(rank).kv for rank in layout.ranks)
        if growth > WINDOW_SHARE * layout.vram_budget and not request.step_tokens:
            return False
        return min(map(longer.room, layout.ranks)) >= 0 and all(
            layout.gpu(group[0]).caches or _holds_all_experts(longer, group, request.gpu_experts)
            for group in layout.groups
        )

    plan, asked = layout.team.plans[0], request.step_tokens
    exchanged = (
        4 * layout.decoder.hidden_size * (layout.decoder.streams + 2 * len(layout.team.shares))
    )
    pinned = EXCHANGE_BYTES if pin_limit is None else min(EXCHANGE_BYTES, pin_limit // 4)
    longest = min(plan.context, asked or pinned // exchanged)
    lengths = [min(asked, plan.kv_pages * PAGE_TOKENS)] if asked else []
    lengths += [tokens for tokens in LONG_STEPS if tokens <= longest]
    return next(filter(fits, (layout.with_all(step_tokens=each) for each in lengths)), layout)


def _deal_experts(layout: Layout, group: range, limit: int | None) -> Layout:
    """Cards take experts by speed as far as they have room, and then any that are left."""
    blocks = layout.on_gpu(group[0])
    rooms = list(map(layout.room, group))
    speeds = [layout.cards[rank].speed.vram for rank in group]
    layers = [
        _Layer(index, each.count if limit is None else min(limit, each.count), each.bytes_each)
        for index, block in enumerate(blocks)
        if (each := block.experts)
    ]
    fair = divide_within(sum(layer.most * layer.size for layer in layers), speeds, rooms)
    dealt, held = [0] * len(blocks), [[0] * len(blocks) for _ in group]
    for portions in (fair, rooms):
        for member, portion in enumerate(portions):
            rooms[member] -= _take(layers, dealt, held[member], portion)
    for rank, counts in zip(group, held, strict=True):
        leading = (0,) * layout.gpu(rank).first_block
        layout = layout.with_gpus([rank], resident_experts=(*leading, *counts))
    return layout


def _take(layers: list[_Layer], dealt: list[int], held: list[int], room: float) -> int:
    """Take from the layer that has dealt fewest, until no next expert fits. Return the bytes."""
    turns = sorted((dealt[layer.block], *layer) for layer in layers)
    taken = 0
    while turns:
        count, index, most, size = heapq.heappop(turns)
        if count < most and taken + size <= room:
            dealt[index] += 1
            held[index] += 1
            taken += size
            heapq.heappush(turns, (count + 1, index, most, size))
    return taken
