"""What chat and the server do on a machine that does not lead."""

import os

from engine.errors import EngineError
from engine.settings import DEFAULT_MODEL, Settings
from engine.terminal.status import Status


def follow_unless_leading(model: str | None, settings: Settings) -> None:
    """Return only on the leader, or on a machine that works alone."""
    if settings.machines is None:
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise EngineError(
                "Under torchrun, pass --machines with every machine's address, in the order of "
                "their ranks. Several GPUs in one machine need no torchrun."
            )
        return
    from engine.hosts.roster import Roster

    if Roster.of(settings).rank == 0:
        return
    from engine.api.drafting import with_drafter
    from engine.api.opening import describe_layers, open_files
    from engine.hosts.agreement import Agreement
    from engine.hosts.follower import follow

    name, request = DEFAULT_MODEL if model is None else model, settings.placement_request()
    with Status() as status:
        checkpoint = open_files(name, settings, lambda line: status.progress(line, None))
        decoder = with_drafter(describe_layers(checkpoint, settings), checkpoint, settings, None)
        agreement = Agreement(name, decoder, settings, request, status.note)
        follow(agreement, status.note, status.progress)
