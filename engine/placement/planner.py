"""Decide what lives where. Given a described machine, this is a pure function."""

from collections.abc import Iterator

from engine.errors import EngineError
from engine.layers.decoder import Decoder
from engine.placement.card_choice import Cards, budget_notes, line_ups, usable_cards
from engine.placement.decode_time import decode_seconds
from engine.placement.fitting import Fitting
from engine.placement.layout import Layout
from engine.placement.machine import Machine
from engine.placement.placement import Candidate, Placement
from engine.placement.probe import probe_machine
from engine.placement.request import LAYER, Request
from engine.placement.sizes import GIB, show_size
from engine.placement.threads import simultaneous_threads

__all__ = ["Placement", "Request", "place"]

# Predictions this close count as equal: a share of the time, and the doubt in each block's waits.
CLOSE_SHARE, CLOSE_BLOCK_SECONDS = 0.01, 5e-6


def place(decoder: Decoder, request: Request, machine: Machine | None = None) -> Placement:
    """Without a machine it plans for this one, with assumed speeds."""
    _check_against_model(decoder, request)
    machine = machine or probe_machine(with_gpus=request.allows_gpu)
    cards, notes = usable_cards(machine, request)
    fittings = list(_fittings(decoder, request, machine, cards))
    layouts = [layout for fitting in fittings if (layout := fitting.fit())]
    if not layouts:
        max(fittings, key=lambda each: each.ranks * each.reaches_cards).refuse()
    candidates = tuple(
        Candidate(each, decode_seconds(each, machine.memory)) for each in layouts if each.cards
    )
    layout = _best(candidates, request) if candidates else layouts[0]
    notes += budget_notes(layout.cards or cards[:1], request)
    if cards and not layout.cards:
        shortage = fittings[0].vram_shortage(layout.team.plans[0].all_tokens)
        notes.append(f"{shortage} The CPU runs alone.")
    elif request.ranks is None:
        notes += _idle_cards(layout, cards)
    if cards and request.tokens and any(map(layout.on_cpu, layout.ranks)):
        widest = max(fittings, key=lambda each: each.ranks)
        if mode := widest.cache_mode_for_cards(request.tokens):
            notes.append(f"With --cache-mode {mode}, no block would be left to the CPU.")
    notes += _flag_notes(layout, request)
    notes += _cpu_notes(layout, machine)
    return Placement(layout, machine.memory, tuple(notes), candidates)


def _check_against_model(decoder: Decoder, request: Request) -> None:
    if request.context is not None and request.context > decoder.max_context:
        raise EngineError(
            f"--context {request.context} is past this model's limit. "
            f"Pass --context {decoder.max_context} or less."
        )
    if request.split == LAYER and (request.ranks or 1) > len(decoder.entry_blocks):
        raise EngineError(
            f"--split layer needs a block for each of {request.ranks} ranks, but this model has "
            f"{len(decoder.entry_blocks)} at which one can begin. "
            "Use fewer ranks, or --split tensor."
        )


def _fittings(
    decoder: Decoder, request: Request, machine: Machine, cards: Cards
) -> Iterator[Fitting]:
    for some in line_ups(cards, request):
        for split in request.splits if len(some) > 1 else request.splits[:1]:
            if split != LAYER or len(some) <= len(decoder.entry_blocks):
                yield Fitting(decoder, request, machine, some, split)


def _best(candidates: tuple[Candidate, ...], request: Request) -> Layout:
    """The fastest. Among equals, the longest context, then the fewest cards, then the first."""
    as_asked = [each for each in candidates if request.split and each.layout.split] or candidates
    least = min(each.seconds for each in as_asked)
    blocks = len(candidates[0].layout.decoder.blocks)
    close = least * (1 + CLOSE_SHARE) + blocks * CLOSE_BLOCK_SECONDS
    equals = (each.layout for each in as_asked if each.seconds <= close)
    return min(equals, key=lambda each: (-each.team.plans[0].context, each.team.ranks))


def _idle_cards(layout: Layout, cards: Cards) -> list[str]:
    idle = ", ".join(each.device for each in cards if each not in layout.cards)
    everything = ",".join(each.device for each in cards)
    return [f"{idle} would not help. --devices {everything} asks for every card."] if idle else []


def _flag_notes(layout: Layout, request: Request) -> Iterator[str]:
    plan, asked = layout.team.plans[0], request.step_tokens
    if asked and plan.step_tokens < min(asked, plan.all_tokens):
        yield f"Steps of {asked:,} tokens do not fit in VRAM, so they have {plan.step_tokens:,}."
    if layout.cards and request.gpu_experts is not None and layout.ram.experts:
        unused = sum(map(layout.room, layout.ranks))
        if unused >= GIB:
            yield (
                f"--gpu-experts {request.gpu_experts} leaves {show_size(unused)} of VRAM unused. "
                "Without it, more experts run on the GPU."
            )


def _cpu_notes(layout: Layout, machine: Machine) -> Iterator[str]:
    if (excess := layout.ram.total - machine.memory.available) > 0:
        yield (
            f"{show_size(excess)} of the experts do not fit in RAM, which has no room for a cache "
            "of them either. The system pages them in from disk, which is very slow."
        )
    most, plans = simultaneous_threads(machine.cpu), layout.team.plans
    if layout.team.shares and len(plans) > most:
        yield f"Only {most} of the {len(plans)} ranks can run at once; fewer are faster."
    elif layout.cpu_threads > most:
        yield f"Only {most} of the threads can run at once; --threads {most} is faster."
