"""What a worker does: it loads its part, then steps while there is work and sleeps otherwise."""

import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn, Protocol, TypeAlias

from engine.errors import EngineError
from engine.layers.decoder import Decoder
from engine.parallel.messages import (
    Cancel,
    Failed,
    Loaded,
    Loading,
    Report,
    Save,
    Saved,
    Submit,
    Vocabulary,
)
from engine.parallel.process import Parent
from engine.placement.team import Team
from engine.runtime.cache_setup import prepare_cache
from engine.runtime.relay import TeamMemory
from engine.runtime.requests import Event, Sampled
from engine.runtime.scheduler import Scheduler
from engine.runtime.speculation.drafter import Drafter
from engine.runtime.step import RecurrentRunner

# Each report wakes the front, which takes a core from the kernels for a moment. So the tokens of
# a fast model travel together, still as often as the eye can follow.
REPORT_SECONDS = 0.06
# How often an idle worker looks whether the disk cache's writer can take more.
WRITER_SECONDS = 0.01


class RankRunner(RecurrentRunner, Protocol):
    @property
    def drafter(self) -> Drafter | None: ...

    def follow(self) -> NoReturn: ...


MakeRunner: TypeAlias = Callable[
    [Decoder, Team, Callable[[float], None], int, TeamMemory | None], RankRunner
]


def serve(parent: Parent, make_runner: MakeRunner) -> None:
    with reporting_failure(parent):
        decoder, team, rank, memory, limits = parent.receive()
        plan = team.plans[rank]
        os.environ.update(plan.environment)
        make_cache = None if rank else prepare_cache(decoder, team, limits)
        runner = make_runner(decoder, team, lambda done: parent.send(Loading(done)), rank, memory)
        parent.send(Loaded())
        if make_cache is None:
            runner.follow()
        Loop(parent, Scheduler(runner, plan, make_cache(runner), drafter=runner.drafter)).run()


@contextmanager
def reporting_failure(parent: Parent) -> Iterator[None]:
    """Around all of a worker's work. It never returns."""
    try:
        yield
    except Exception as error:
        parent.send(Failed(_describe(error)))
    # The front ends the team. Until then, a worker that has gone is one that died.
    while True:
        parent.receive()


class Loop:
    def __init__(self, parent: Parent, scheduler: Scheduler) -> None:
        self._parent = parent
        self._scheduler = scheduler
        self._held: list[tuple[int, Event]] = []
        self._due = 0.0

    def run(self) -> None:
        try:
            while True:
                if not self._scheduler.busy:
                    self._rest()
                while self._parent.poll():
                    self._obey(self._parent.receive())
                if self._scheduler.busy:
                    self._step()
        finally:
            self._report()

    def _rest(self) -> None:
        """Sleep until a message comes, or else give the time to the disk cache."""
        cache = self._scheduler.cache
        self._report()
        if not cache.is_saving:
            self._obey(self._parent.receive())
        while cache.is_saving and not self._scheduler.busy:
            with suppress(TimeoutError):
                self._obey(self._parent.receive(0 if cache.save_one() else WRITER_SECONDS))

    def _obey(self, message: Submit | Cancel | Vocabulary | Save) -> None:
        match message:
            case Submit(key, request):
                self._scheduler.add(key, request)
            case Cancel(key):
                self._scheduler.cancel(key)
            case Vocabulary(tokens):
                self._scheduler.vocabulary = tokens
            case Save():
                self._scheduler.cancel_all()
                self._scheduler.cache.save_all()
                self._parent.send(Saved())

    def _step(self) -> None:
        events = self._scheduler.step()
        self._held += events
        only_tokens = all(isinstance(event, Sampled) for _, event in events)
        if time.perf_counter() >= self._due or not only_tokens:
            self._report()

    def _report(self) -> None:
        self._parent.send(Report(self._held, self._scheduler.statistics()))
        self._held, self._due = [], time.perf_counter() + REPORT_SECONDS


def _describe(error: Exception) -> str:
    if isinstance(error, EngineError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "It ran out of memory. Close other programs, or lower --context."
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (at {Path(place.filename).name}:{place.lineno})"
