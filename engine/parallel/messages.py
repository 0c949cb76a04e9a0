"""What the front and a worker say to each other."""

from typing import TYPE_CHECKING, NamedTuple

from engine.runtime.cache_limits import CacheLimits
from engine.runtime.requests import Event, Request
from engine.runtime.statistics import Statistics

if TYPE_CHECKING:  # these import numpy, which would delay the worker's start
    from engine.layers.decoder import Decoder
    from engine.placement.team import Team
    from engine.runtime.relay import TeamMemory


class Load(NamedTuple):
    """The front's first message."""

    decoder: "Decoder"
    team: "Team"
    rank: int
    memory: "TeamMemory | None"  # None in a team of one
    cache: CacheLimits


class Vocabulary(NamedTuple):
    """Comes before the first request with a grammar."""

    tokens: object


class Submit(NamedTuple):
    key: int
    request: Request


class Cancel(NamedTuple):
    key: int


class Save(NamedTuple):
    """The front is about to end the team. Rank 0 answers with Saved."""


class Saved(NamedTuple):
    pass


class Loading(NamedTuple):
    fraction: float


class Loaded(NamedTuple):
    pass


class Waiting(NamedTuple):
    """The team is not hung: it waits for another machine."""


class Lost(NamedTuple):
    """Another machine is gone, through no fault of this worker."""

    cause: str


class Report(NamedTuple):
    events: list[tuple[int, Event]]
    statistics: Statistics


class Failed(NamedTuple):
    """A worker's last message."""

    cause: str
