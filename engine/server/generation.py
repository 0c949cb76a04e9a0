"""The one request type, and what a dialect must be able to write about its answer."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from engine.api.engine import Engine
from engine.api.events import Event
from engine.api.options import Options
from engine.api.prepared import Prepared
from engine.api.stream import Stream
from engine.server.body import Json
from engine.server.errors import HttpError
from engine.server.image_links import ImageLink

# A server-sent event's data, or the finished text of one.
Frame: TypeAlias = Json | str


@dataclass(frozen=True)
class Generation:
    """A chat if it has `messages`, or else text to continue."""

    model: str
    options: dict[str, Any]  # the engine's
    messages: Sequence[Json] = ()
    prompts: Sequence[str | list[int]] = ()
    samples: int = 1  # for each prompt
    stream: bool = False
    # The client's names for the engine's fields, where they differ.
    spellings: dict[str, str] = field(default_factory=dict)
    links: Sequence[ImageLink] = ()  # to be fetched before `prepare`

    @property
    def choices(self) -> int:
        return self.samples * (len(self.prompts) or 1)

    def prepare(self, engine: Engine, defaults: dict[str, Any]) -> list[Prepared]:
        """One for each choice. Samples of one prompt take consecutive seeds."""
        if self.messages:
            prepared = [engine.prepare_chat(self.messages, **defaults | self.options)]
        else:
            shared = defaults.keys() & Options.__annotations__
            options = {name: defaults[name] for name in shared} | self.options
            prepared = [engine.prepare_text(prompt, **options) for prompt in self.prompts]
        return [_sample(each, number) for each in prepared for number in range(self.samples)]


class Reply(ABC):
    """It is given every event, whether or not the client gets the frames that result."""

    model = ""  # the name of the one that answers
    engine: Engine
    prepared: Sequence[Prepared]

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    @abstractmethod
    def take(self, choice: int, event: Event) -> Iterator[Frame]: ...

    @abstractmethod
    def conclude(self, streams: Sequence[Stream]) -> Iterator[Frame]:
        """After every choice's last event."""

    @abstractmethod
    def whole(self, streams: Sequence[Stream]) -> Json:
        """The body for a client that does not stream. It comes after `conclude`."""

    @abstractmethod
    def keep_alive(self) -> Iterator[Frame]: ...

    @abstractmethod
    def fail(self, error: HttpError) -> Iterator[Frame]: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def _sample(prepared: Prepared, number: int) -> Prepared:
    sampling = prepared.request.sampling
    if sampling.seed is not None:
        sampling = replace(sampling, seed=sampling.seed + number)
    return replace(prepared, request=replace(prepared.request, sampling=sampling))
