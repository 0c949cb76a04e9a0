"""A team whose ranks are threads, which spares starting processes."""

import threading
from contextlib import contextmanager, suppress

from engine.runtime.relay import HANDED_ON, TeamMemory
from engine.runtime.runner import ModelRunner


class _Dismissed(Exception):
    pass


def _leave():
    raise _Dismissed


@contextmanager
def threaded_team(decoder, team, theirs=None, **options):
    """Gives rank 0. The others may be given other weights."""
    memory = TeamMemory.allocate(decoder, team) if team.ranks > 1 else None
    leader, *followers = (
        ModelRunner(theirs if rank and theirs else decoder, team, None, rank, memory, **options)
        for rank in range(team.ranks)
    )

    def follow(runner):
        with suppress(_Dismissed):
            runner.follow()
        runner._relay.announce(HANDED_ON)

    threads = [threading.Thread(target=follow, args=(each,), daemon=True) for each in followers]
    for thread in threads:
        thread.start()
    yield leader
    for runner in followers:
        runner._relay.read_order = _leave
    if followers:
        leader._relay.begin_step()
        leader._relay.announce(HANDED_ON)
    for thread in threads:
        thread.join()
