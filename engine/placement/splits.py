"""The ways worth trying to divide a model among cards, the plainest first."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from engine.layers.decoder import Decoder
from engine.layers.sharding import NOTHING
from engine.placement.card_choice import Cards, ChosenCard
from engine.placement.footprint import GRAPH_BYTES, all_expert_bytes, kv_bytes, loaded_bytes
from engine.placement.gpu_share import LONG_STEPS
from engine.placement.layout import Layout
from engine.placement.plan import Plan
from engine.placement.proportions import divide_within
from engine.placement.team import Team
from engine.placement.windows import spared_vram


def share_options(decoder: Decoder, plan: Plan, cards: Cards) -> list[tuple[float, ...]]:
    """Even, by speed, by VRAM, and between. Cuts are coarse, so only the real parts can tell."""
    rooms = [max(1, _room(decoder, plan, each)) for each in cards]
    dense = sum(_dense_sizes(decoder, plan))
    by_speed = _fractions(divide_within(dense, [each.speed.vram for each in cards], rooms))
    by_room = _fractions(rooms)
    blends = (
        tuple(round(a + (b - a) * blend, 2) for a, b in zip(by_speed, by_room, strict=True))
        for blend in (0, 0.5, 1)
    )
    return list(dict.fromkeys([(round(1 / len(cards), 2),) * len(cards), *blends]))


def cut_options(decoder: Decoder, plan: Plan, cards: Cards) -> list[tuple[int, ...]]:
    """Every card equally full, or the fastest cards as full as they can be."""
    entries, sizes = decoder.entry_blocks, _dense_sizes(decoder, plan)
    # Blocks that must stay together count as one.
    runs = [slice(*ends) for ends in pairwise([*entries, len(sizes)])]
    dense = [sum(sizes[run]) for run in runs]
    experts = [all_expert_bytes(decoder.blocks[run]) for run in runs]
    even = _fill_evenly(dense, experts, _layer_rooms(decoder, plan, cards))

    whole = [a + b for a, b in zip(dense, experts, strict=True)]
    rooms = _layer_rooms(decoder, replace(plan, step_tokens=LONG_STEPS[-1]), cards)
    left = sum(whole)
    for rank in sorted(range(len(cards)), key=lambda rank: -cards[rank].speed.vram):
        # Blocks are whole, so up to one block's worth of each card stays empty.
        rooms[rank] = min(rooms[rank], left + max(whole))
        left = max(0, left - max(0, rooms[rank] - max(whole)))
    options = dict.fromkeys([even, _pack(whole, rooms)])
    return [tuple(entries[cut] for cut in cuts) for cuts in options]


def _fractions(parts: Sequence[float]) -> list[float]:
    return [part / sum(parts) for part in parts]


def _dense_sizes(decoder: Decoder, plan: Plan) -> list[int]:
    """The VRAM that each block takes without its experts."""
    return [
        loaded_bytes(block.dense_tensors())
        + kv_bytes([block], plan)
        - spared_vram([block], plan)
        + GRAPH_BYTES
        for block in decoder.blocks
    ]


def _room(decoder: Decoder, plan: Plan, card: ChosenCard, with_head: bool = False) -> int:
    """What one card has for blocks."""
    part = decoder if with_head else replace(decoder, head=decoder.head.shard(NOTHING))
    return Layout.of(part, Team((plan,)), (card,)).room(0) + sum(_dense_sizes(decoder, plan))


def _layer_rooms(decoder: Decoder, plan: Plan, cards: Cards) -> list[int]:
    last = len(cards) - 1
    return [_room(decoder, plan, each, rank == last) for rank, each in enumerate(cards)]


def _fill_evenly(dense: list[int], experts: list[int], rooms: list[int]) -> tuple[int, ...]:
    """Find the most that blocks can weigh and still fit: first their experts, then spare room."""

    def weights(load: float) -> list[float]:
        return [max(load, 1) * (a + min(load, 1) * b) for a, b in zip(dense, experts, strict=True)]

    low, high = 0.0, 1 + max(0, sum(rooms)) / sum(dense)
    for _ in range(24):
        load = (low + high) / 2
        sizes = weights(load)
        fits = sum(sizes[: _pack(sizes, rooms)[0]]) <= rooms[0]
        low, high = (load, high) if fits else (low, load)
    return _pack(weights(low), rooms)


def _pack(sizes: Sequence[float], rooms: Sequence[int]) -> tuple[int, ...]:
    """From the last rank back, each takes what fits, or one block. Rank 0 has the rest."""
    cuts, start = [], len(sizes)
    for rank in range(len(rooms) - 1, 0, -1):
        start -= 1
        used = sizes[start]
        while start > rank and used + sizes[start - 1] <= rooms[rank]:
            start -= 1
            used += sizes[start]
        cuts.append(start)
    return tuple(reversed(cuts))
