"""What a worker does: it loads its part, then steps while there is work and sleeps otherwise."""

import os
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, Protocol, TypeAlias

from engine.errors import EngineError
from engine.layers.decoder import Decoder
from engine.parallel.messages import Cancel, Failed, Loaded, Loading, Report, Submit, Vocabulary
from engine.parallel.process import Parent
from engine.placement.team import Team
from engine.runtime.relay import TeamMemory
from engine.runtime.requests import Event, Sampled
from engine.runtime.scheduler import Scheduler
from engine.runtime.step import StepRunner

# Each report wakes the front, which takes a core from the kernels for a moment. So the tokens of
# a fast model travel together, still as often as the eye can follow.
REPORT_SECONDS = 0.03


class RankRunner(StepRunner, Protocol):
    def follow(self) -> NoReturn: ...


MakeRunner: TypeAlias = Callable[
    [Decoder, Team, Callable[[float], None], int, TeamMemory | None], RankRunner
]


def serve(parent: Parent, make_runner: MakeRunner) -> NoReturn:
    try:
        decoder, team, rank, memory, _ = parent.receive()
        plan = team.plans[rank]
        os.environ.update(plan.environment)
        runner = make_runner(decoder, team, lambda done: parent.send(Loading(done)), rank, memory)
        parent.send(Loaded())
        if rank:
            runner.follow()
        _generate(parent, Scheduler(runner, plan))
    except Exception as error:
        parent.send(Failed(_describe(error)))
    # The front ends the team. Until then, a worker that has gone is one that died.
    while True:
        parent.receive()


def _generate(parent: Parent, scheduler: Scheduler) -> None:
    held: list[tuple[int, Event]] = []
    due = 0.0

    def report() -> None:
        nonlocal due
        parent.send(Report(held, scheduler.statistics()))
        held.clear()
        due = time.perf_counter() + REPORT_SECONDS

    try:
        while True:
            while not scheduler.busy or parent.poll():
                if not (scheduler.busy or parent.poll()):
                    report()
                match parent.receive():
                    case Vocabulary(tokens):
                        scheduler.vocabulary = tokens
                    case Submit(key, request):
                        scheduler.add(key, request)
                    case Cancel(key):
                        scheduler.cancel(key)
            if admitted := scheduler.admit():
                held += admitted
                report()
            events = scheduler.step()
            held += events
            only_tokens = all(isinstance(event, Sampled) for _, event in events)
            if time.perf_counter() >= due or not only_tokens:
                report()
    finally:
        report()


def _describe(error: Exception) -> str:
    if isinstance(error, EngineError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "It ran out of memory. Close other programs, or lower --context."
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (at {Path(place.filename).name}:{place.lineno})"
