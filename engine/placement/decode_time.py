"""Predict how long a layout takes to decode a token. It is rough, and mostly ranks layouts."""

from collections.abc import Iterable

from engine.layers.decoder import Block, Decoder
from engine.layers.feed_forward import MixtureOfExperts
from engine.placement.footprint import all_expert_bytes, loaded_bytes
from engine.placement.layout import Layout
from engine.placement.machine import Memory

# What a block's dozen kernels cost however few bytes they read, as measured on an H100.
BLOCK_SECONDS = 40e-6
# The tokens of KV that the predicted token attends to.
TYPICAL_CONTEXT = 2048
ASSUMED_RAM_SPEED = 50e9
# What a card's link adds to that. On a desktop, it reads the same RAM as the cores.
ASSUMED_LINK_SPEED = 10e9
ASSUMED_DISK_SPEED = 2e9
# Of the disk's time and the processors', this much of the shorter is hidden behind the longer.
DISK_OVERLAP = 0.5


def miss_rate(cached: float) -> float:
    """For a cache of this share of the experts. It fits rates published for real models."""
    return float((1 - cached**0.5) ** 1.9)


def decode_seconds(layout: Layout, memory: Memory) -> float:
    ram_speed, decoder = memory.speed or ASSUMED_RAM_SPEED, layout.decoder
    if layout.cards:
        computing = sum(_group_seconds(layout, group, ram_speed) for group in layout.groups)
    else:
        computing = cpu_seconds(decoder.blocks, ram_speed) + decoder.head.weight.nbytes / ram_speed
    if layout.paged_share is None:
        return computing
    missed = miss_rate(1 - bytes_on_disk(layout) / all_expert_bytes(decoder.blocks))
    reading = missed * sum(map(_routed, decoder.blocks)) / (memory.disk_speed or ASSUMED_DISK_SPEED)
    return computing + reading - DISK_OVERLAP * min(computing, reading)


def bytes_on_disk(layout: Layout) -> int:
    """Of the experts that neither RAM nor VRAM holds, at any one time."""
    if layout.paged_share is None:
        return 0
    total, ranks = all_expert_bytes(layout.decoder.blocks), range(len(layout.cards))
    # VRAM's copies of pinned experts free no RAM.
    in_vram = sum(layout.vram(rank).experts for rank in ranks) * (1 - layout.pinned_bytes / total)
    return max(0, total - layout.ram.experts - int(in_vram))


def cpu_seconds(blocks: Iterable[Block], ram_speed: float) -> float:
    return sum(_attention(each) + _dense(each) + _routed(each) for each in blocks) / ram_speed


def weight_bytes_per_token(decoder: Decoder) -> float:
    return decoder.head.weight.nbytes + sum(
        loaded_bytes(block.attention.dense_tensors()) + _dense(block) + _routed(block)
        for block in decoder.blocks
    )


def _group_seconds(layout: Layout, group: range, ram_speed: float) -> float:
    """Ranks wait for the slowest of them after every layer."""
    speeds = {rank: layout.cards[rank].speed for rank in group}
    lead = group[0]

    def slowest(sizes: dict[int, float]) -> float:
        return max(size / speeds[rank].vram for rank, size in sizes.items())

    seconds = cpu_seconds(layout.on_cpu(lead), ram_speed)
    all_reduce = max(each.hand_off for each in speeds.values()) if len(group) > 1 else 0.0
    for index in range(layout.gpu(lead).first_block, len(layout.parts[lead].blocks)):
        blocks = {rank: layout.parts[rank].blocks[index] for rank in group}
        seconds += BLOCK_SECONDS + 2 * all_reduce
        seconds += slowest({rank: _attention(block) for rank, block in blocks.items()})
        seconds += slowest({rank: _dense(block) for rank, block in blocks.items()})
        if experts := blocks[lead].experts:
            held = {rank: layout.gpu(rank).resident_experts[index] for rank in group}
            each = _routed(blocks[lead]) / experts.count
            cached = sum(held.values()) / experts.count
            if cached < 1:
                missed = miss_rate(cached) * _routed(blocks[lead])
                seconds += missed / (ram_speed + ASSUMED_LINK_SPEED * len(group))
                seconds += speeds[lead].hand_off
            rest = (experts.count - sum(held.values())) / len(group)
            seconds += slowest({rank: (held[rank] + rest) * each for rank in group})
    seconds += slowest({rank: layout.parts[rank].head.weight.nbytes for rank in group})
    # The host starts the step and takes its result.
    return seconds + max(each.host_hand_off for each in speeds.values())


def _attention(block: Block) -> float:
    layer = block.attention
    kept = TYPICAL_CONTEXT * layer.kv_bytes_per_token + 2 * layer.state_bytes
    return loaded_bytes(layer.dense_tensors()) + kept


def _dense(block: Block) -> float:
    return loaded_bytes(block.feed_forward.dense_tensors() + block.residual_tensors())


def _routed(block: Block) -> float:
    layer = block.feed_forward
    return layer.top_k * layer.experts.bytes_each if isinstance(layer, MixtureOfExperts) else 0
