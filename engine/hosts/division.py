"""How many blocks each machine takes. Given described machines, these are pure functions."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from engine.errors import EngineError
from engine.layers.decoder import Block, Decoder
from engine.placement.card_choice import usable_cards
from engine.placement.decode_time import ASSUMED_RAM_SPEED, cpu_seconds, decode_seconds
from engine.placement.fitting import USUAL_CONTEXTS
from engine.placement.footprint import (
    CPU_WORKER_BYTES,
    GPU_WORKER_BYTES,
    all_expert_bytes,
    cuda_context_bytes,
    loaded_bytes,
)
from engine.placement.machine import Machine
from engine.placement.planner import place
from engine.placement.request import Request
from engine.placement.team import layer_part

# The share of a machine's free memory that is left for working memory and for the system.
SPARE_SHARE = 0.1


class Offer(NamedTuple):
    room: int  # bytes of RAM and VRAM for weights and KV
    speed: float  # blocks a second, predicted


def make_offer(decoder: Decoder, request: Request, machine: Machine, machines: int) -> Offer:
    """Its speed is that for an even share of the model, or for as much of one as fits."""
    cards, _ = usable_cards(machine, request)
    blocks = max(1, len(decoder.blocks) // machines)
    room = machine.memory.available - (len(cards) * GPU_WORKER_BYTES or CPU_WORKER_BYTES)
    room += sum(max(0, each.budget - cuda_context_bytes(each.card, blocks)) for each in cards)
    room = max(1, int(room * (1 - SPARE_SHARE)))
    blocks = max(1, min(blocks, room // max(_sizes(decoder, request))))
    last = len(decoder.blocks)
    sample = layer_part(decoder, (last - blocks, last), 1)
    seconds = cpu_seconds(sample.blocks, machine.memory.speed or ASSUMED_RAM_SPEED)
    with suppress(EngineError):  # if its real share does not fit either, that is reported
        if cards and (layout := place(sample, request, machine).layout).cards:
            seconds = decode_seconds(layout, machine.memory)
    return Offer(room, blocks / seconds)


def divide_blocks(decoder: Decoder, request: Request, offers: Sequence[Offer]) -> list[int]:
    """The offers are in the order of the blocks, so the last machine also has the head.

    Machines get work by their speed, as far as their memory goes. If together they have too
    little, all are overfilled by the same factor, and read the rest from disk.
    """
    ends = [0, *accumulate(_sizes(decoder, request))]
    last, head = len(decoder.blocks), loaded_bytes(decoder.head.dense_tensors())
    edges = [*decoder.entry_blocks, last]

    def fill(offer: Offer, start: int, stop: int) -> float:
        return max(1.0, (ends[stop] - ends[start] + head * (stop == last)) / offer.room)

    def best(cost: Callable[[Offer, int, int], float]) -> tuple[float, list[int]]:
        """The division whose costliest machine costs least."""
        reached: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
        for number, offer in enumerate(offers, 1):
            reached = {
                stop: min(
                    (max(worst, cost(offer, start, stop)), [*counts, stop - start])
                    for start, (worst, counts) in reached.items()
                    if start < stop
                )
                for stop in edges[number:]
            }
        return reached[last]

    least_fill, _ = best(fill)

    def seconds(offer: Offer, start: int, stop: int) -> float:
        return (stop - start) / offer.speed if fill(offer, start, stop) <= least_fill else math.inf

    return best(seconds)[1]


def _sizes(decoder: Decoder, request: Request) -> list[int]:
    tokens = request.tokens or min(USUAL_CONTEXTS[-1], decoder.max_context)

    def size(block: Block) -> int:
        weights = loaded_bytes(block.dense_tensors()) + all_expert_bytes([block])
        return weights + tokens * block.attention.kv_bytes_per_token

    return list(map(size, decoder.blocks))
