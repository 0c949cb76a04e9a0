"""All that the back end asks of CUDA, so that tests can put a stricter driver in its place."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

from engine.kernels.gpu.launch import Launch


class Mark(Protocol):
    """A point in some queue of the GPU's work."""

    def __call__(self) -> bool:
        """Whether the work before it is done."""


class Driver(Protocol):
    """One GPU and one stream. Queued work may not start until `idle` or `synchronize` is called.

    Failures are raised as EngineError.
    """

    def free_bytes(self) -> int: ...

    def allocate(self, size: int) -> torch.Tensor:
        """Zeroed uint8 VRAM."""

    def register(self, memory: np.ndarray) -> int | None:
        """Pin whole pages for as long as the driver lives, and return their device address.

        None means that the system refused.
        """

    def copy(self, source: torch.Tensor, out: torch.Tensor) -> None:
        """Queue a copy from pinned RAM."""

    def send(self, source: torch.Tensor, out: torch.Tensor) -> Callable[[], bool]:
        """Start a copy to pinned RAM beside the stream. Return what tells whether it is done."""

    def fetch(self, copies: Sequence[tuple[int, int, int]], after: Mark | None) -> Mark:
        """Queue copies from pinned RAM beside the stream, behind earlier ones and `after`.

        Each is an address in VRAM, the host's address of the source, and a size.
        """

    def mark(self) -> Mark: ...

    def follow(self, mark: Mark) -> None:
        """Make the stream's later work wait for it."""

    def prepare(self, launches: Sequence[Launch]) -> None:
        """Compile what is new among these, several at a time."""

    def launch(self, launches: Sequence[Launch]) -> None: ...

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Return what queues these as one graph. Each kernel must have run before."""

    def idle(self) -> bool:
        """Whether all queued work is done."""

    def synchronize(self) -> None: ...
