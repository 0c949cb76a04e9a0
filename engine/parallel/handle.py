"""The front's side of one team of workers, from its start to its end."""

import itertools
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from engine.errors import EngineError
from engine.parallel.messages import (
    Cancel,
    Failed,
    Load,
    Loaded,
    Loading,
    Lost,
    Report,
    Save,
    Saved,
    Submit,
    Vocabulary,
    Waiting,
)
from engine.parallel.process import Pulse, WorkerDied, WorkerProcess
from engine.runtime.cache_limits import CacheLimits
from engine.runtime.requests import Event, Finished, Request
from engine.runtime.statistics import Statistics

if TYPE_CHECKING:  # these would delay the first worker's start
    from engine.layers.decoder import Decoder
    from engine.parallel.watchdog import Watchdog
    from engine.placement.team import Team
    from engine.runtime.relay import Relay, TeamMemory

T = TypeVar("T")
CLOSED = "The engine is closed."
# The longest that closing waits for the disk cache.
SAVE_SECONDS = 20.0
# On Windows, Ctrl-C does not interrupt a wait on a lock.
_WAIT_SLICE = 0.2


class Assignment(NamedTuple):
    decoder: "Decoder"
    team: "Team"
    devices: tuple[str, ...]  # each rank's, as the user spells it
    cache: CacheLimits = CacheLimits()
    # Makes what grammars need to know of the tokenizer. It is large, so it is sent only once.
    vocabulary: Callable[[], object] = lambda: None
    # Talks with a new team's first worker before that is told to load.
    introduce: Callable[[WorkerProcess], None] = lambda worker: None


class Job:
    """A request that a team has been given."""

    def __init__(self, withdraw: Callable[[], None]) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._withdraw = withdraw
        self._on_events: Callable[[], object] = lambda: None

    def next_event(self) -> Event:
        return _take(self._events)

    def poll(self) -> Event | None:
        try:
            return self._events.get_nowait()
        except queue.Empty:
            return None

    def watch(self, on_events: Callable[[], object]) -> None:
        """Call `on_events`, on any thread, whenever there may be something to `poll`."""
        self._on_events = on_events
        on_events()

    def cancel(self) -> None:
        self._withdraw()
        self.deliver([Finished("cancelled")])

    def deliver(self, events: list[Event]) -> None:
        for event in events:
            self._events.put(event)
        with suppress(RuntimeError):  # the watcher's event loop has closed
            self._on_events()


class TeamHandle:
    """A thread sorts rank 0's reports by job, so a slow reader holds up nobody else.

    Ranks wait for each other without a time limit, so the first failure ends them all.
    `submit`, `close` and `Job.cancel` are safe from any thread.
    """

    def __init__(self, module: str, on_fault: Callable[["TeamHandle"], None]) -> None:
        """Rank 0 starts at once, and the others when `load` tells how many there are."""
        self._module = module
        self._on_fault = on_fault
        self._workers = [WorkerProcess(module)]
        self._unsent_vocabulary: Callable[[], object] | None = None
        self._sending_vocabulary = threading.Lock()
        self._keys = itertools.count()
        self._jobs: dict[int, Job] = {}
        self._fractions: list[float] = []
        self._unloaded: set[int] = set()
        self._news_of_load: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._memory: TeamMemory | None = None
        self._relay: Relay | None = None
        self._saves = False
        self._saved = threading.Event()
        self._watchdog: Watchdog | None = None
        # Reentrant, since a finalizer may close the engine at any allocation.
        self._failing = threading.RLock()
        self.loaded = False
        self._statistics = Statistics()
        self.failure: str | None = None
        # Whether some caller has been given the failure as an error.
        self.failure_reported = False

    @property
    def pids(self) -> list[int]:
        return [worker.pid for worker in self._workers]

    @property
    def first_worker(self) -> WorkerProcess:
        return self._workers[0]

    @property
    def statistics(self) -> Statistics:
        """As of the last step, but with the requests that have come since."""
        latest = self._statistics
        return replace(latest, waiting=max(0, len(self._jobs) - latest.running))

    def load(self, model: Assignment, on_progress: Callable[[float], None]) -> None:
        """Return when the model is ready. After Ctrl-C, a second call goes on waiting."""
        if self._watchdog is None:
            try:
                self._start(model)
            except BaseException as error:  # half a team is of no use
                self._fail(str(error) or "Loading was interrupted.")
                self.failure_reported = True
                raise
        elif not self._unloaded:
            return
        on_progress(0.0)
        while self._unloaded and self.failure is None:
            _take(self._news_of_load)
            on_progress(min(sum(self._fractions) / len(self._fractions), 0.99))
        if self.failure is not None:
            self.failure_reported = True
            raise EngineError(self.failure)
        on_progress(1.0)

    def submit(self, request: Request) -> Job:
        assert self._watchdog
        if request.grammar is not None:
            self._send_vocabulary()
        key = next(self._keys)
        job = self._jobs[key] = Job(lambda: self._withdraw(key))
        try:
            self._workers[0].send(Submit(key, request))
            self._watchdog.wake()
        except BaseException:
            job.cancel()
            raise
        if self.failure is not None:  # it may have come just before the job was listed
            self._fail_jobs(self.failure)
        return job

    def await_failure(self) -> str:
        """For a team that another machine gives its work. The watchdog sees one endless job."""
        assert self._watchdog
        job = self._jobs[next(self._keys)] = Job(lambda: None)
        self._watchdog.wake()
        while self.failure is None:
            job.next_event()
        return self.failure

    def close(self) -> None:
        """Return when the workers have gone, and their memory is free."""
        try:
            if self._saves and self.loaded and self.failure is None:
                self._save()
        finally:
            self._fail(CLOSED)
            for worker in self._workers:
                worker.close()

    def _save(self) -> None:
        self.failure = CLOSED
        self._fail_jobs(CLOSED)
        self._workers[0].send(Save())
        for _ in range(int(SAVE_SECONDS / _WAIT_SLICE)):
            if self._saved.wait(_WAIT_SLICE):
                break

    def _start(self, model: Assignment) -> None:
        from engine.parallel.watchdog import Watchdog

        model.introduce(self.first_worker)
        ranks = model.team.ranks
        self._unsent_vocabulary = model.vocabulary
        self._saves = model.cache.folder is not None
        self._fractions, self._unloaded = [0.0] * ranks, set(range(ranks))
        with self._failing:
            if self.failure is not None:
                raise EngineError(self.failure)
            if ranks > 1:
                self._share_memory(model)
            while len(self._workers) < ranks:
                self._workers.append(WorkerProcess(self._module))
            self._watchdog = Watchdog(self._workers, self._awaited_ranks, self._fail)
            for rank, worker in enumerate(self._workers):
                worker.name = f"The worker of rank {rank} ({model.devices[rank]})"
                worker.send(Load(model.decoder, model.team, rank, self._memory, model.cache))
                threading.Thread(target=self._listen, args=(rank,), daemon=True).start()
            self._watchdog.wake()

    def _share_memory(self, model: Assignment) -> None:
        from engine.runtime.relay import Relay, TeamMemory

        try:
            self._memory = TeamMemory.allocate(model.decoder, model.team)
        except OSError as error:
            raise EngineError(f"Cannot make the memory that the ranks share: {error}") from None
        self._relay = Relay(self._memory, model.decoder, model.team, 0)

    def _awaited_ranks(self) -> list[int]:
        """Those of which at least one should be working. None, if the team is idle."""
        if not (self._unloaded or self._jobs):
            return []
        relay = self._relay
        # Rank 0's load ends with steps, in which it waits for the others.
        return [*sorted(self._unloaded - {0}), *(relay.awaited_ranks() if relay else [0])]

    def _send_vocabulary(self) -> None:
        with self._sending_vocabulary:
            if self._unsent_vocabulary:
                self._workers[0].send(Vocabulary(self._unsent_vocabulary()))
                self._unsent_vocabulary = None

    def _withdraw(self, key: int) -> None:
        if self._jobs.pop(key, None):
            self._workers[0].send(Cancel(key))

    def _listen(self, rank: int) -> None:
        worker = self._workers[rank]
        try:
            while True:
                self._deliver(rank, worker.receive())
        except WorkerDied as error:
            self._fail(str(error))
        except Exception as error:
            # If another rank has died, this is an echo, and that rank's listener has the cause.
            if worker.ended or not any(other.ended for other in self._workers):
                self._fail(f"{worker.name} failed: {error}")

    def _deliver(
        self,
        rank: int,
        message: Report | Loading | Loaded | Saved | Failed | Pulse | Waiting | Lost,
    ) -> None:
        assert self._watchdog
        match message:
            case Report(events, statistics):
                self._watchdog.note_step()
                self._statistics = statistics
                self._sort_events(events)
            case Waiting():
                self._watchdog.note_step()
            case Pulse(place):
                self._watchdog.note_pulse(rank, place)
            case Loading(fraction):
                self._fractions[rank] = fraction
                self._news_of_load.put(None)
            case Loaded():
                self._unloaded.discard(rank)
                if not self._unloaded:
                    self.loaded = True
                    self._watchdog.note_loaded()
                self._news_of_load.put(None)
            case Saved():
                self._saved.set()
            case Lost(cause):
                self._fail(cause)
            case Failed(cause):
                raise EngineError(cause)

    def _sort_events(self, events: list[tuple[int, Event]]) -> None:
        by_key = defaultdict(list)
        for key, event in events:
            by_key[key].append(event)
        for key, own in by_key.items():
            find = self._jobs.pop if isinstance(own[-1], Finished) else self._jobs.get
            if job := find(key, None):
                job.deliver(own)

    def _fail(self, cause: str) -> None:
        with self._failing:
            is_fault = self.failure is None and cause != CLOSED
            self.failure = self.failure or cause
            for worker in self._workers:
                worker.kill()
            if self._watchdog:
                self._watchdog.stop()
            self._memory = self._relay = None
        self._saved.set()
        self._news_of_load.put(None)
        self._fail_jobs(self.failure)
        if is_fault:
            self._on_fault(self)

    def _fail_jobs(self, cause: str) -> None:
        for key in list(self._jobs):
            if job := self._jobs.pop(key, None):
                self.failure_reported = True
                job.deliver([Finished("error", cause)])


def _take(source: queue.SimpleQueue[T]) -> T:
    while True:
        try:
            return source.get(timeout=_WAIT_SLICE)
        except queue.Empty:
            pass
