"""Meets the other machines through torch's TCPStore, and makes gloo groups with them."""

import platform
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeAlias

import torch
from torch.distributed import PrefixStore, ProcessGroupGloo, Store, TCPStore

from engine.errors import EngineError, cause_of
from engine.hosts.messages import Mismatch
from engine.hosts.roster import Roster, family_of

Group: TypeAlias = Any  # a ProcessGroupGloo, whose stubs lack most of its methods
_LOOK_SECONDS = 0.1


def meet(roster: Roster, patience: float, groups: Mapping[str, Sequence[int]]) -> list[Group]:
    """Wait up to `patience` seconds for every machine. Return a group for each set of ranks."""
    deadline = time.monotonic() + patience

    def await_all(absent: Callable[[], list[int]]) -> None:
        while ranks := absent():
            if time.monotonic() > deadline:
                raise EngineError(
                    f"Still without {' and '.join(map(roster.name, ranks))} after {patience:.0f} "
                    "s. Start Windlass there, and check the network; then try again."
                )
            time.sleep(_LOOK_SECONDS)

    try:
        if roster.rank:
            await_all(lambda: [] if _leader_listens(roster) else [0])
        store = _open_store(roster)
        _greet(store, roster, await_all)
        return [_group(store, roster, name, ranks) for name, ranks in groups.items()]
    except RuntimeError as error:
        raise EngineError(
            f"Cannot connect to the other machines: {str(error).splitlines()[0]} "
            "Check that each can reach all others, and that no firewall is in the way."
        ) from None


def _leader_listens(roster: Roster) -> bool:
    """The store's own retries back off for many seconds."""
    leader, own = (roster.addresses[0], roster.port), (roster.addresses[roster.rank], 0)
    with suppress(OSError), socket.create_connection(leader, 1.0, own) as probe:
        # Where one machine plays all parts, TCP may join a socket to itself.
        return bool(probe.getsockname() != probe.getpeername())
    return False


def _open_store(roster: Roster) -> Store:
    return TCPStore(
        roster.addresses[0],
        roster.port,
        is_master=roster.rank == 0,
        timeout=timedelta(seconds=roster.timeout),
        wait_for_workers=False,
        # Without a socket, the store would listen on every interface.
        master_listen_fd=None if roster.rank else _listen(roster).detach(),
        use_libuv=False,  # torch for Windows lacks it
    )


def _listen(roster: Roster) -> socket.socket:
    address = roster.addresses[0]
    try:
        return socket.create_server((address, roster.port), family=family_of(address))
    except OSError as error:
        raise EngineError(
            f"Cannot listen on {address}, port {roster.port}: {cause_of(error)}. "
            "Pass another --machine-port on every machine."
        ) from None


def _greet(
    store: Store, roster: Roster, await_all: Callable[[Callable[[], list[int]]], None]
) -> None:
    """Compare what must be the same for gloo to connect at all."""
    release = ".".join(torch.__version__.split(".")[:2])
    own = f"torch {release} on {platform.system()} with --machines {','.join(roster.addresses)}"
    store.set(f"setup/{roster.rank}", own)

    def absent() -> list[int]:
        here = [rank for rank in range(roster.count) if store.check([f"setup/{rank}"])]
        for rank in here:
            if (other := store.get(f"setup/{rank}").decode(errors="replace")) != own:
                # The store ends with the leader, and the other machine has yet to read it.
                time.sleep(10 * _LOOK_SECONDS)
                raise Mismatch(
                    f"The machines differ: {roster.name(rank)} runs {other}, but this one {own}."
                )
        return [rank for rank in range(roster.count) if rank not in here]

    await_all(absent)


def _group(store: Store, roster: Roster, name: str, ranks: Sequence[int]) -> Group:
    """`init_process_group` would listen wherever the host's name resolves to."""
    gloo: Any = ProcessGroupGloo
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=roster.addresses[roster.rank])]
    options._timeout = timedelta(seconds=roster.timeout)
    options._threads = 1
    return gloo(PrefixStore(name, store), ranks.index(roster.rank), len(ranks), options)
