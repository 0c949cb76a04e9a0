"""Which machines take part, and which of them this one is."""

import ipaddress
import os
import socket
from dataclasses import dataclass

from engine.errors import EngineError
from engine.settings import Settings

DEFAULT_PORT = 29650
DEFAULT_TIMEOUT = 15.0
MAX_MACHINES = 16


@dataclass(frozen=True)
class Roster:
    """Machine 0 leads. A step visits the others in order, and ends on the leader."""

    addresses: tuple[str, ...]
    rank: int
    port: int = DEFAULT_PORT
    timeout: float = DEFAULT_TIMEOUT  # seconds of silence after which a machine is lost

    @staticmethod
    def of(settings: Settings) -> "Roster":
        addresses = _addresses(settings.machines or "")
        port, timeout = settings.machine_port, settings.machine_timeout
        if port is not None and not 0 < port < 1 << 16:
            raise EngineError(f"--machine-port must be from 1 to 65535, not {port}.")
        if timeout is not None and not 1 <= timeout <= 3600:
            raise EngineError(f"--machine-timeout must be from 1 to 3600 seconds, not {timeout}.")
        rank = _own_rank(addresses, settings.machine_rank)
        return Roster(addresses, rank, port or DEFAULT_PORT, timeout or DEFAULT_TIMEOUT)

    @property
    def count(self) -> int:
        return len(self.addresses)

    @property
    def order(self) -> tuple[int, ...]:
        """The machines, from the one with the first block to the one with the head."""
        return (*range(1, self.count), 0)

    def name(self, rank: int) -> str:
        return f"machine {rank} ({self.addresses[rank]})"


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _addresses(text: str) -> tuple[str, ...]:
    """Names are not taken: a machine often resolves its own to a loopback address."""
    try:
        parsed = [ipaddress.ip_address(each.strip()) for each in text.split(",")]
    except ValueError:
        parsed = []
    if not 2 <= len(parsed) <= MAX_MACHINES:
        raise EngineError(
            f"--machines must list the IP addresses of 2 to {MAX_MACHINES} machines, such as "
            f"192.168.1.10,192.168.1.11, not {text!r}."
        )
    for each in parsed:
        if each.is_unspecified or each.is_multicast:
            raise EngineError(f"--machines has {each}, which is not one machine's address.")
    if len({(each.version, each.is_loopback) for each in parsed}) > 1:
        raise EngineError(
            f"The addresses in --machines {text} cannot all reach each other. Use only IPv4 or "
            "only IPv6, and loopback addresses for all machines or for none."
        )
    return tuple(map(str, parsed))


def _own_rank(addresses: tuple[str, ...], rank: int | None) -> int:
    if rank is None and "TORCHELASTIC_RUN_ID" in os.environ:
        if (size := os.environ["WORLD_SIZE"]) != str(len(addresses)):
            raise EngineError(
                f"torchrun starts {size} processes, but --machines lists {len(addresses)}. "
                f"Pass it --nnodes {len(addresses)} --nproc-per-node 1."
            )
        rank = int(os.environ["RANK"])
    if rank is not None and not 0 <= rank < len(addresses):
        raise EngineError(f"--machine-rank must be from 0 to {len(addresses) - 1}, not {rank}.")
    asked = range(len(addresses)) if rank is None else [rank]
    own = [each for each in asked if _is_own(addresses[each])]
    if not own:
        raise EngineError(
            f"This machine does not have the address {' or '.join(addresses[n] for n in asked)}. "
            "Correct --machines, or this machine's rank."
        )
    if len(own) > 1:
        raise EngineError("Several addresses in --machines are this one's. Pass --machine-rank.")
    return own[0]


def _is_own(address: str) -> bool:
    try:
        with socket.socket(family_of(address)) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
