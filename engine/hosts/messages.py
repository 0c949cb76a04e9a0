"""What a machine's front and its first worker say to each other before the model loads.

None of these leaves the machine.
"""

from typing import NamedTuple

from engine.errors import EngineError
from engine.hosts.roster import Roster


class Mismatch(EngineError):
    """The machines cannot work together as they were started, so waiting will not help."""


class Meet(NamedTuple):
    """The worker answers with an empty Gathered once all machines have come."""

    roster: Roster
    patience: float


class Gather(NamedTuple):
    note: bytes


class Gathered(NamedTuple):
    notes: list[bytes]  # every machine's
