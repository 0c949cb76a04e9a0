"""The front's side of a meeting: the machines compare notes, divide the model and plan alike."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

from engine.errors import EngineError
from engine.hosts.division import Offer, divide_blocks, make_offer
from engine.hosts.identity import model_digest, software_version
from engine.hosts.messages import Gather, Gathered, Meet, Mismatch
from engine.hosts.roster import Roster
from engine.layers.decoder import Decoder
from engine.measurement.calibration import Calibration
from engine.measurement.survey import survey_machine
from engine.parallel.messages import Failed, Lost
from engine.parallel.process import WorkerProcess
from engine.placement.machine import Machine
from engine.placement.placement import Placement
from engine.placement.planner import place
from engine.placement.request import Request
from engine.placement.team import layer_part
from engine.placement.threads import plan_threads
from engine.settings import Settings

# After a loss, the leader waits this many time-outs for a machine before a request fails.
RETURN_TIMEOUTS = 2
# So that a note stays within network.NOTE_BYTES.
_NAME_CHARACTERS, _ERROR_CHARACTERS = 100, 1000


class Limits(NamedTuple):
    """What all machines' plans must share. The leader's flags decide them."""

    context: int | None
    kv_tokens: int | None
    step_tokens: int | None
    max_running: int | None


class Agreement:
    """The leader keeps its first plan, so after a loss the others must fit the same one again."""

    # After `reach`: this machine, and where its blocks go.
    machine: Machine
    placement: Placement

    def __init__(
        self,
        name: str,
        decoder: Decoder,
        settings: Settings,
        request: Request,
        on_status: Callable[[str], None],
    ) -> None:
        self.roster = roster = Roster.of(settings)
        self._decoder, self._request, self._on_status = decoder, request, on_status
        _check_model(decoder, roster)
        self._blocks = _named_blocks(settings.machine_blocks, decoder, roster)
        self._limits = Limits(*(getattr(request, field) for field in Limits._fields))
        self._identity = {
            "version": software_version(),
            "name": name[-_NAME_CHARACTERS:],
            "digest": model_digest(decoder),
        }
        self._settled = False
        self._worker: WorkerProcess | None = None

    def lead(self, worker: WorkerProcess) -> None:
        if self.roster.rank:
            raise EngineError(
                f"Only {self.roster.name(0)} takes requests. On this one, run "
                "`python -m engine.serve` with the same model and --machines."
            )
        self.reach(worker)

    def reach(self, worker: WorkerProcess) -> None:
        """Through a team's first worker, before that is told to load."""
        if worker is self._worker:
            return
        self._worker, roster = worker, self.roster
        others = (roster.name(rank) for rank in range(roster.count) if rank != roster.rank)
        self._on_status(f"Waiting for {' and '.join(others)}.")
        self._ask(Meet(roster, RETURN_TIMEOUTS * roster.timeout if self._settled else math.inf))
        self._compare(self._gather(lambda: self._identity))
        blocks, limits, fixed = self._gather(lambda: (self._blocks, self._limits, self._settled))[0]
        request = replace(self._request, **Limits(*limits)._asdict())
        self._gather(lambda: self._survey(request))
        blocks = blocks or self._divide(request)
        cuts = _cuts(blocks, roster)
        part = layer_part(self._decoder, cuts, roster.order.index(roster.rank))
        limits = self._plan(part, request, fixed)
        if not self._settled:
            shares = (f"{count} on {roster.name(rank)}" for rank, count in enumerate(blocks))
            self._on_status(f"Blocks: {', '.join(shares)}.")
        if roster.rank == 0:
            self._blocks, self._limits, self._settled = blocks, limits, True

    def _compare(self, identities: list[dict[str, str]]) -> None:
        first, name = identities[0], self.roster.name
        for rank, other in enumerate(identities):
            if other["version"] != first["version"]:
                self._refuse(
                    f"The machines run different versions of Windlass: {name(0)} has "
                    f"{first['version']}, and {name(rank)} has {other['version']}. "
                    "Install the same one on all."
                )
            if other["digest"] != first["digest"]:
                self._refuse(
                    f"The machines have different models: {name(0)} has {first['name']} "
                    f"({first['digest']}), and {name(rank)} has {other['name']} "
                    f"({other['digest']}). Give all the same files and the same model flags."
                )

    def _survey(self, request: Request) -> None:
        if not self._settled:
            self.machine = survey_machine(request, self._on_status)

    def _divide(self, request: Request) -> list[int]:
        def offer() -> Offer:
            threads = plan_threads(self.machine.cpu, request.threads)
            speed = Calibration(self.machine, self._on_status).ram(threads).get("ram")
            machine = replace(self.machine, memory=replace(self.machine.memory, speed=speed))
            return make_offer(self._decoder, request, machine, self.roster.count)

        offers, order = self._gather(offer), self.roster.order
        counts = divide_blocks(self._decoder, request, [Offer(*offers[rank]) for rank in order])
        return [counts[order.index(rank)] for rank in range(self.roster.count)]

    def _plan(self, part: Decoder, request: Request, fixed: bool) -> Limits:
        """All plan again with the least that any can do, until they are of one mind."""

        def attempt() -> tuple[Limits, bool]:
            if not self._settled:
                self.placement = place(part, request, self.machine)
            plan = self.placement.plan
            limits = Limits(plan.context, plan.all_tokens, plan.step_tokens, plan.step_sequences)
            return limits, plan.gpu is not None

        while True:
            answers = self._gather(attempt)
            each = [Limits(*limits) for limits, _ in answers]
            if len(set(each)) == 1:
                return each[0]
            if fixed:
                rank = next(rank for rank, limits in enumerate(each) if limits != each[0])
                self._refuse(
                    f"There is less room on {self.roster.name(rank)} than before, and steps of "
                    f"{each[0].step_tokens} tokens no longer fit. Free its VRAM, or start "
                    f"{self.roster.name(0)} again."
                )
            # A CPU can take steps of any size, and should not hold a GPU to its usual ones.
            steps = [limits[2] for limits, has_gpu in answers if has_gpu]
            least = Limits(*map(min, zip(*each, strict=True)))
            if steps and request.step_tokens is None:
                least = least._replace(step_tokens=min(steps))
            request = replace(request, **least._asdict())

    def _gather(self, work: Callable[[], object]) -> list[Any]:
        """Every machine's result, through JSON. If one refuses, all tell why."""
        try:
            note = {"result": work()}
        except EngineError as error:
            note = {
                "error": str(error).encode("ascii", "backslashreplace").decode()[:_ERROR_CHARACTERS]
            }
        notes = list(map(json.loads, self._ask(Gather(json.dumps(note).encode()))))
        for rank, each in enumerate(notes):
            if "error" in each:
                self._refuse(f"On {self.roster.name(rank)}: {each['error']}")
        return [each["result"] for each in notes]

    def _refuse(self, cause: str) -> NoReturn:
        # One more round, lest a machine see this one leave before it has learnt why.
        with suppress(EngineError):
            self._ask(Gather(b""))
        raise Mismatch(cause)

    def _ask(self, message: Meet | Gather) -> list[bytes]:
        assert self._worker
        self._worker.send(message)
        answer: Gathered | Failed | Lost | EngineError = self._worker.receive()
        if isinstance(answer, Gathered):
            return answer.notes
        raise answer if isinstance(answer, EngineError) else EngineError(answer.cause)


def _check_model(decoder: Decoder, roster: Roster) -> None:
    if len(decoder.entry_blocks) < roster.count:
        raise EngineError(
            f"--machines needs a block for each of {roster.count} machines, but this model has "
            f"{len(decoder.entry_blocks)} at which one can begin. Use fewer machines."
        )


def _cuts(counts: list[int], roster: Roster) -> tuple[int, ...]:
    return tuple(accumulate(counts[rank] for rank in roster.order[:-1]))


def _check_cuts(cuts: tuple[int, ...], decoder: Decoder) -> None:
    if wrong := set(cuts).difference(entries := decoder.entry_blocks):
        raise EngineError(
            f"--machine-blocks begins a machine at block {min(wrong)}, which attends to what an "
            f"earlier block selects. Begin each at one of {', '.join(map(str, entries))}."
        )


def _named_blocks(text: str | None, decoder: Decoder, roster: Roster) -> list[int] | None:
    if text is None:
        return None
    with suppress(ValueError):
        counts = [int(each) for each in text.split(",")]
        if len(counts) == roster.count and min(counts) > 0 and sum(counts) == len(decoder.blocks):
            _check_cuts(_cuts(counts, roster), decoder)
            return counts
    raise EngineError(
        f"--machine-blocks must give each of the {roster.count} machines at least one block, and "
        f"add up to this model's {len(decoder.blocks)}, which {text!r} does not."
    )
