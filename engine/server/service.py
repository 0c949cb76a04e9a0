"""What all requests share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from engine.api.events import Usage
from engine.server.errors import HttpError
from engine.server.image_links import ImageFetcher
from engine.server.library import Library
from engine.server.limits import DEFAULT_MAX_QUEUE, KEEP_ALIVE_SECONDS
from engine.server.metrics import Metrics


@dataclass
class Service:
    library: Library
    note: Callable[[str], None]  # it must never be given text from a request
    describe_usage: Callable[[Usage], str]
    defaults: dict[str, Any] = field(default_factory=dict)  # the engine's options
    max_queue: int = DEFAULT_MAX_QUEUE
    keep_alive_seconds: float = KEEP_ALIVE_SECONDS
    images: ImageFetcher = field(default_factory=ImageFetcher)

    def __post_init__(self) -> None:
        self.places_taken = 0
        self.last_usage: Usage | None = None
        self.metrics = Metrics(self.library, lambda: self.places_taken)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Each choice of a request takes a place in the queue, while it waits and while it runs."""
        if self.places_taken + count > self.max_queue:
            raise HttpError(
                429,
                f"The queue is full: it holds {self.max_queue} requests. Try again later, or start "
                "the server with a larger --max-queue.",
                code="rate_limit_exceeded",
            )
        self.places_taken += count
        try:
            yield
        finally:
            self.places_taken -= count
