"""The front of a machine that does not lead: it keeps its blocks at the leader's service."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import NoReturn

from engine.errors import EngineError
from engine.hosts.agreement import Agreement
from engine.hosts.messages import Mismatch
from engine.measurement.calibration import Calibration
from engine.parallel.handle import Assignment, TeamHandle
from engine.parallel.supervisor import MACHINE_WORKER

# Before another try, if the last ended before the model was loaded.
PAUSE_SECONDS = 2.0


def follow(
    agreement: Agreement,
    on_status: Callable[[str], None],
    on_progress: Callable[[str, float | None], None],
) -> NoReturn:
    """It ends only on Ctrl-C, or if the machines cannot agree at the start."""
    has_served = False
    while True:
        with closing(TeamHandle(MACHINE_WORKER, lambda team: None)) as team:
            try:
                agreement.reach(team.first_worker)
                placement = agreement.placement
                on_status(placement.table())
                plans = Calibration(agreement.machine, on_status).calibrated(placement.layout)
                part = Assignment(placement.layout.decoder, plans, placement.devices)
                team.load(part, partial(on_progress, "Loading"))
                has_served = True
                on_status(f"Working for {agreement.roster.name(0)}. Ctrl-C ends this.")
                on_status(team.await_failure())
                continue
            except EngineError as error:
                if isinstance(error, Mismatch) and not has_served:
                    raise
                on_status(str(error))
        time.sleep(PAUSE_SECONDS)
