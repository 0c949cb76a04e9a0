"""Keeps a team of workers available: it starts one at once, and another after a fault."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Literal

from engine.errors import EngineError
from engine.parallel.handle import CLOSED, Assignment, TeamHandle
from engine.parallel.process import WorkerProcess
from engine.runtime.statistics import Statistics, Totals

WORKER, MACHINE_WORKER = "engine.parallel.worker", "engine.hosts.worker"
# Pauses before restarts that no request has asked for, while teams keep dying unused.
PAUSE_SECONDS = (0, 1, 5, 30, 120)


class Supervisor:
    """Any number of threads may share it."""

    def __init__(
        self,
        on_status: Callable[[str], None],
        module: str = WORKER,
        *,
        restart_at_once: bool = False,
    ) -> None:
        """Without `restart_at_once`, a team that has failed is replaced at the next request."""
        self._on_status = on_status
        self._module = module
        self._restart_at_once = restart_at_once
        self._loading = threading.Lock()
        self._closed = threading.Event()
        self._model: Assignment | None = None
        self._failed_loads = 0
        self._unused_teams = 0
        # The totals of earlier teams, and the team: one value, so that readers need no lock.
        self._current = Totals(), TeamHandle(module, self._on_fault)

    @property
    def state(self) -> Literal["loading", "ready", "failed", "closed"]:
        team = self._team
        if self._closed.is_set():
            return "closed"
        if team.failure is not None:
            return "failed"
        return "ready" if team.loaded else "loading"

    @property
    def failure(self) -> str | None:
        return self._team.failure

    @property
    def pids(self) -> list[int]:
        return self._team.pids

    @property
    def first_worker(self) -> WorkerProcess:
        return self._team.first_worker

    def statistics(self) -> Statistics:
        """As of the last step. It never waits."""
        earlier, team = self._current
        latest = team.statistics
        shown = latest if team.failure is None else Statistics()
        return replace(shown, totals=earlier + latest.totals)

    def ready_team(self, model: Assignment, on_progress: Callable[[float], None]) -> TeamHandle:
        """Return once every rank has loaded its part. Callers that wait together share one try."""
        failed_loads = self._failed_loads
        with self._loading:
            self._model = model
            if self._team.failure is not None and failed_loads != self._failed_loads:
                raise EngineError(self._team.failure)
            if self._team.failure is not None:
                self._restart(model.team.ranks)
            try:
                self._team.load(model, on_progress)
            except EngineError:
                self._failed_loads += 1
                raise
            return self._team

    def close(self) -> None:
        """It takes no lock, so that it also ends a load on another thread."""
        self._closed.set()
        self._team.close()

    @property
    def _team(self) -> TeamHandle:
        return self._current[1]

    def _restart(self, ranks: int) -> None:
        if self._closed.is_set():
            raise EngineError(CLOSED)
        failed = self._team
        unheard = "" if failed.failure_reported else f"{failed.failure}\n"
        self._on_status(f"{unheard}Restarting the worker{'s' * (ranks > 1)}.")
        failed.close()
        totals = self.statistics().totals + Totals(restarts=1)
        self._current = totals, TeamHandle(self._module, self._on_fault)
        if self._closed.is_set():  # meanwhile, from another thread
            self._team.close()

    def _on_fault(self, failed: TeamHandle) -> None:
        if self._restart_at_once and failed.loaded:
            threading.Thread(target=self._recover, args=(failed,), daemon=True).start()

    def _recover(self, failed: TeamHandle) -> None:
        assert self._model
        if failed.statistics.totals.generated_tokens:
            self._unused_teams = 0
        while not self._closed.wait(PAUSE_SECONDS[min(self._unused_teams, len(PAUSE_SECONDS) - 1)]):
            self._unused_teams += 1
            with suppress(EngineError):  # `failure` has it
                self.ready_team(self._model, lambda _: None)
                return
