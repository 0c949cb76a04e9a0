"""Which cards a model may run on, and how much of their memory the model may take."""

from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from engine.errors import EngineError
from engine.placement.footprint import cuda_context_bytes
from engine.placement.machine import Card, CardSpeed, Machine
from engine.placement.obstacles import driver_fault, first_obstacle
from engine.placement.request import Request
from engine.placement.sizes import GIB, MIB, show_size

# Left free when no budget is given. A desktop's needs grow as windows open, and Windows then
# spills VRAM to RAM without a word.
DESKTOP_RESERVE = GIB
HEADLESS_RESERVE = 256 * MIB


@dataclass(frozen=True)
class ChosenCard:
    index: int  # the user's cuda:N
    card: Card
    budget: int  # bytes for one rank, its CUDA context included

    @property
    def device(self) -> str:
        return f"cuda:{self.index}"

    @property
    def speed(self) -> CardSpeed:
        """An unmeasured card counts as an RTX 4090, scaled by its cores."""
        cores = self.card.cuda_cores or 16384
        return self.card.speed or CardSpeed(900e9 * cores / 16384, 10e-6, 50e-6)


Cards: TypeAlias = tuple[ChosenCard, ...]


def usable_cards(machine: Machine, request: Request) -> tuple[Cards, list[str]]:
    """Return the cards, as named or else best first, and what the user should know of them."""
    if not request.allows_gpu:
        return (), []
    cards, named = machine.gpus.cards, request.card_indices
    indices = named or range(len(cards))
    if not cards or max(indices) >= len(cards):
        reason = _why_no_card(machine, request)
        if request.requires_gpu:
            _refuse(reason, machine, request)
        return (), [reason] if machine.gpus.driver_fault or request.vram_gib else []
    reasons = [
        f"cuda:{index} cannot be used: {obstacle}"
        for index in sorted(indices, key=lambda index: cards[index].capability, reverse=True)
        if (obstacle := first_obstacle(machine, cards[index]))
    ]
    usable = tuple(
        ChosenCard(index, cards[index], _budget(cards[index], request) // indices.count(index))
        for index in indices
        if first_obstacle(machine, cards[index]) is None
    )
    if len(usable) >= (request.ranks or 1):
        return usable if named else _roomiest_first(usable), []
    if usable and not named:
        _refuse(" ".join([_too_few(machine, request, usable), *reasons]), machine, request)
    if request.requires_gpu:
        _refuse(reasons[0], machine, request)
    return (), reasons[:1]


def line_ups(cards: Cards, request: Request) -> list[Cards]:
    """The sets worth planning for: the roomiest and the fastest cards, for each number of them."""
    if request.card_indices or not cards:
        return [cards]
    fastest = sorted(cards, key=lambda each: -each.speed.vram) if _differ(cards) else cards
    sizes = [request.ranks] if request.ranks else range(1, len(cards) + 1)
    sets = (order[:size] for size in sizes for order in (cards, fastest))
    return list(dict.fromkeys(tuple(each for each in cards if each in some) for some in sets))


def cards_to_measure(machine: Machine, request: Request) -> Cards:
    """Those whose speeds decide something: none, unless there is a choice."""
    cards = tuple(
        each
        for each in {each.index: each for each in usable_cards(machine, request)[0]}.values()
        if each.budget > cuda_context_bytes(each.card, blocks=0)
    )
    has_choice = request.ranks is None or (request.ranks > 1 and _differ(cards))
    return cards if len(cards) > 1 and has_choice else ()


def budget_notes(cards: Cards, request: Request) -> list[str]:
    return [
        f"--vram-gib {request.vram_gib:g} is more than the {show_size(card.free_bytes)} "
        f"free on {device}, so the budget is {show_size(spare_vram(card))}."
        for device, card in {each.device: each.card for each in cards}.items()
        if request.vram_gib and request.vram_gib * GIB > card.free_bytes
    ]


def spare_vram(card: Card) -> int:
    return max(0, card.free_bytes - (DESKTOP_RESERVE if card.serves_desktop else HEADLESS_RESERVE))


def _budget(card: Card, request: Request) -> int:
    budget = spare_vram(card)
    if request.vram_gib is not None and request.vram_gib * GIB <= card.free_bytes:
        budget = int(request.vram_gib * GIB)
    return min(budget, int(card.total_bytes * (request.vram_share or 1)))


def _differ(cards: Cards) -> bool:
    return len({each.card.name for each in cards}) > 1


def _roomiest_first(cards: Cards) -> Cards:
    """Memory decides, since it is what spares the CPU; a difference under 1 GiB does not."""
    left, order = list(cards), []
    while left:
        most = max(each.budget for each in left)
        roomy = [each for each in left if each.budget > most - GIB]
        order.append(max(roomy, key=lambda each: each.card.cuda_cores or 0))
        left.remove(order[-1])
    return tuple(order)


def _refuse(reason: str, machine: Machine, request: Request) -> NoReturn:
    if machine.gpus.cards and (request.ranks or 1) > 1:
        remedy = "Without --devices and --tensor-parallel-size, every GPU that helps is used."
        raise EngineError(f"{reason}\n{remedy}")
    raise EngineError(f"{reason}\nTo run without a GPU, pass --devices cpu.")


def _too_few(machine: Machine, request: Request, usable: Cards) -> str:
    names = ", ".join(f"{each.device} ({each.card.name})" for each in usable)
    return (
        f"--tensor-parallel-size {request.ranks} needs {request.ranks} GPUs, but only "
        f"{len(usable)} can be used: {names}.{_hidden(machine)}"
    )


def _hidden(machine: Machine) -> str:
    return f" CUDA_VISIBLE_DEVICES hides {machine.gpus.hidden} more." if machine.gpus.hidden else ""


def _why_no_card(machine: Machine, request: Request) -> str:
    gpus = machine.gpus
    if gpus.cards:
        names = ", ".join(f"cuda:{index} ({card.name})" for index, card in enumerate(gpus.cards))
        missing = max(request.card_indices)
        return f"There is no cuda:{missing}. Choose from {names}.{_hidden(machine)}"
    if gpus.hidden:
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it, or name a card's index or UUID."
    return str(driver_fault(machine) or "No NVIDIA GPU with a driver was found.")
