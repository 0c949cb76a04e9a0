"""How many bytes of experts each rank may copy into pinned RAM, from which its card reads them."""

from collections.abc import Iterator

from engine.placement.footprint import all_expert_bytes, pinned_for_steps
from engine.placement.layout import Layout
from engine.placement.machine import Machine
from engine.placement.sizes import GIB
from engine.placement.team import bytes_on_host

# Pinned RAM cannot be paged out, so the larger of these stays free.
MARGIN_SHARE, MARGIN_BYTES = 0.05, 4 * GIB
# Windows refuses near half of RAM, and a refusal can spoil later attempts.
WDDM_SHARE = 0.4


def unlock_experts(layout: Layout, machine: Machine) -> Layout:
    """Converted experts can leave VRAM only if RAM has room for them as well."""
    if not layout.cards:
        return layout
    unlocked, memory = layout.with_gpus(layout.ranks, locks_experts=False), machine.memory
    ram, limits = unlocked.ram, [memory.available, memory.commit_available or memory.available]
    fits = ram.essential + ram.converted + MARGIN_BYTES <= min(limits)
    return unlocked if fits or ram.converted == layout.ram.converted else layout


def pin_experts(layout: Layout, machine: Machine) -> Layout:
    wanted = sum(_wish(layout, rank) for rank in layout.ranks) if layout.cards else 0
    return pin_at_most(layout, machine, min(_room(layout, machine, wanted))) if wanted else layout


def pin_at_most(layout: Layout, machine: Machine, most: int) -> Layout:
    wishes = [_wish(layout, rank) for rank in layout.ranks]
    if not (wanted := sum(wishes)):
        return layout
    allowed = max(0, min(wanted, most, *_caps(layout, machine)))
    for rank, wish in enumerate(wishes):
        layout = layout.with_gpus([rank], pinned_bytes=wish * allowed // wanted)
    return layout


def _wish(layout: Layout, rank: int) -> int:
    """Those that start in the cache too, as others may replace them."""
    part = layout.parts[rank]
    return bytes_on_host(part, layout.team.expert_shares(rank, part))


def _room(layout: Layout, machine: Machine, wanted: int) -> Iterator[int]:
    memory, ram = machine.memory, layout.ram
    on_cpu = all_expert_bytes(block for rank in layout.ranks for block in layout.on_cpu(rank))
    # Converted experts are in RAM whether they are pinned or not.
    converted = max(0, ram.converted - on_cpu)
    margin = max(int(memory.total * MARGIN_SHARE), MARGIN_BYTES)
    room = memory.available - margin - (ram.total - ram.experts) - on_cpu
    # What does not fit stays mapped, which needs a file cache: up to half of the room.
    cache = 0 if converted else min(max(0, wanted - room), room // 2)
    yield room - cache
    if memory.commit_available is not None:
        spare = memory.commit_available - ram.scratch - layout.vram_budget - MARGIN_BYTES
        yield converted + max(0, spare)


def _caps(layout: Layout, machine: Machine) -> Iterator[int]:
    if machine.windows:
        yield int(machine.memory.total * WDDM_SHARE) - _mailbox_bytes(layout)
    if machine.memory.pin_limit is not None:
        yield machine.memory.pin_limit - _mailbox_bytes(layout)


def _mailbox_bytes(layout: Layout) -> int:
    plans = zip(layout.parts, layout.team.plans, strict=True)
    return layout.shared_bytes + sum(pinned_for_steps(part, plan) for part, plan in plans)
