"""How many bytes of experts each rank may copy into pinned RAM, from which its card reads them."""

from engine.placement.footprint import all_expert_bytes
from engine.placement.layout import Layout
from engine.placement.machine import Machine
from engine.placement.sizes import GIB, MIB

# Pinned RAM cannot be paged out, so the larger of these stays free.
MARGIN_SHARE, MARGIN_BYTES = 0.05, 4 * GIB
# Windows refuses near half of RAM, and a refusal can spoil later attempts.
WDDM_SHARE = 0.4
# A rank's rings for weights and KV on their way.
STAGING_BYTES = 256 * MIB


def pin_experts(layout: Layout, machine: Machine) -> Layout:
    wishes = (
        [_wish(layout, group) for group in layout.groups for _ in group] if layout.cards else []
    )
    if not (wanted := sum(wishes)):
        return layout
    allowed = max(0, min(wanted, *_limits(layout, machine, wanted)))
    for rank, wish in enumerate(wishes):
        layout = layout.with_gpus([rank], pinned_bytes=wish * allowed // wanted)
    return layout


def _wish(layout: Layout, group: range) -> int:
    """An equal part of the group's experts: those in VRAM too, as others may replace them."""
    experts = all_expert_bytes(layout.on_gpu(group[0]))
    held = sum(layout.vram(rank).experts for rank in group)
    return experts // len(group) if held < experts else 0


def _limits(layout: Layout, machine: Machine, wanted: int) -> list[int]:
    memory, ram = machine.memory, layout.ram
    on_cpu = all_expert_bytes(block for rank in layout.ranks for block in layout.on_cpu(rank))
    # Converted experts are in RAM whether they are pinned or not.
    converted = max(0, ram.converted - on_cpu)
    margin = max(int(memory.total * MARGIN_SHARE), MARGIN_BYTES)
    room = memory.available - margin - (ram.total - ram.experts) - on_cpu
    # What does not fit is paged from disk, which needs a file cache: up to half of the room.
    cache = 0 if converted else min(max(0, wanted - room), room // 2)
    limits = [room - cache]
    if machine.windows:
        limits.append(int(memory.total * WDDM_SHARE) - _mailbox_bytes(layout))
    if memory.commit_available is not None:
        spare = memory.commit_available - ram.scratch - layout.vram_budget - MARGIN_BYTES
        limits.append(converted + max(0, spare))
    if memory.pin_limit is not None:
        limits.append(memory.pin_limit)
    return limits


def _mailbox_bytes(layout: Layout) -> int:
    # A rank and the CPU each have two slots for a step's hidden states.
    slots = 4 * 4 * layout.team.plans[0].step_tokens * layout.decoder.hidden_size
    return layout.shared_bytes + layout.team.ranks * (slots + STAGING_BYTES)
