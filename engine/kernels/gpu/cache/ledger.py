"""The cache's state: which expert lies where, how much of it has arrived, and what it is worth.

It lives in VRAM, where small steps keep it. The host borrows it for large steps and between steps.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from engine.errors import EngineError
from engine.kernels.gpu.cache import policy
from engine.kernels.gpu.memory import Arena, round_up
from engine.kernels.gpu.pinned import PinnedMemory
from engine.kernels.gpu.stream import Stream
from engine.kernels.gpu.workspace import LEDGER_BYTES

# An expert's role: another rank's, always in VRAM, in RAM, or in pinned RAM at place role - PINNED.
FOREIGN, LOCKED, UNPINNED, PINNED = map(tl.constexpr, range(4))
# The words of an errand, a fetch that runs during the attention before a layer.
ERRAND_EXPERT, ERRAND_PLACE, ERRAND_ADDRESS, ERRAND_TICKET = map(tl.constexpr, range(4))
ERRANDS, ERRAND_WORDS = tl.constexpr(2), tl.constexpr(4)


class Books(NamedTuple):
    """A layer's state, as arrays over its experts: torch's, numpy's, or pointers in a kernel."""

    address: Any  # int64: its slot, or 0
    loaded: Any  # int32: how many of its parts are in the slot
    role: Any  # int32
    fast: Any  # float32, as is the next: the averages of policy.py
    slow: Any
    errands: Any  # int64 [ERRANDS * ERRAND_WORDS]


_TYPES = Books("int64", "int32", "int32", "float32", "float32", "int64")


@triton.jit
def read_books(books: Books, ids: tl.tensor, exists: tl.tensor) -> tl.tuple:
    return (
        tl.load(books.address + ids, exists, 0),
        tl.load(books.loaded + ids, exists, 0),
        tl.load(books.role + ids, exists, 0),
        tl.load(books.fast + ids, exists, 0.0),
        tl.load(books.slow + ids, exists, 0.0),
    )


class Page:
    """One layer's books on both sides. The methods edit the host's, which must be current."""

    def __init__(self, host: Books, device: Books, parts: int) -> None:
        self.host, self.device, self.parts = host, device, parts

    @property
    def values(self) -> np.ndarray:
        return policy.value(self.host.fast, self.host.slow)

    @property
    def whole(self) -> np.ndarray:
        return self.host.loaded == self.parts  # type: ignore[no-any-return]

    @property
    def missing(self) -> np.ndarray:
        return (self.host.role > LOCKED.value) & ~self.whole  # type: ignore[no-any-return]

    def end_errands(self) -> None:
        self.host.errands[:] = (-1, 0, 0, self.parts) * ERRANDS.value

    def add_slots(self, addresses: np.ndarray) -> None:
        """Each is booked for the best expert that has none, and stays empty until it is filled."""
        host = self.host
        homeless = np.flatnonzero((host.role > LOCKED.value) & (host.address == 0))
        best = homeless[np.argsort(-self.values[homeless], kind="stable")[: len(addresses)]]
        host.address[best] = addresses

    def remove_slots(self, addresses: np.ndarray) -> None:
        evicted = (self.host.address[:, None] == addresses).any(1)
        self.host.address[evicted] = self.host.loaded[evicted] = 0

    def admit(self, candidates: np.ndarray, values: np.ndarray, margin: float = 0.0) -> np.ndarray:
        """Give slots to those that beat a holder by `margin`, and return them, to be filled."""
        host = self.host
        holders = np.flatnonzero((host.address != 0) & (host.role > LOCKED.value))
        worth = np.where(self.whole, values, -1 - margin)
        worth[candidates] = -np.inf  # their own unfilled slots go first, so that none gets two
        holders = holders[np.argsort(worth[holders], kind="stable")][: len(candidates)]
        best = candidates[np.argsort(-values[candidates], kind="stable")][: len(holders)]
        wins = values[best] > worth[holders] + margin
        best, holders = best[wins], holders[wins]
        addresses = host.address[holders]
        host.address[holders] = host.loaded[holders] = 0
        host.address[best], host.loaded[best] = addresses, self.parts
        return best  # type: ignore[no-any-return]


class Ledger:
    """All layers' books in one block, so that one copy moves them."""

    def __init__(self, stream: Stream, arena: Arena, pinned: PinnedMemory) -> None:
        self._stream = stream
        self._device = arena.allocate((LEDGER_BYTES,), "uint8")
        self._host = pinned.zeros((LEDGER_BYTES,), "uint8", "the expert cache")
        self._used = 0
        self._pages: list[Page] = []
        self._on_host = True

    def add_page(self, experts: int, parts: int) -> Page:
        self.borrow()
        arrays = []
        for name, dtype in _TYPES._asdict().items():
            count = ERRANDS.value * ERRAND_WORDS.value if name == "errands" else experts
            size = count * np.dtype(dtype).itemsize
            at, self._used = slice(self._used, self._used + size), round_up(self._used + size, 16)
            if self._used > LEDGER_BYTES:
                raise EngineError("The model has too many experts for the cache. Use another one.")
            arrays.append(
                (self._host[at].view(dtype), self._device[at].view(getattr(torch, dtype)))
            )
        host, device = zip(*arrays, strict=True)
        self._pages.append(Page(Books(*host), Books(*device), parts))
        self._pages[-1].end_errands()
        return self._pages[-1]

    def borrow(self) -> None:
        """Make the host's books current. No step may be under way."""
        if not self._on_host:
            self._stream.drain()
            used = slice(self._used)
            self._stream.wait(
                self._stream.driver.send(self._device[used], torch.from_numpy(self._host[used]))
            )
            for page in self._pages:
                page.end_errands()
            self._on_host = True

    def give_back(self) -> None:
        if self._on_host:
            used = slice(self._used)
            self._stream.driver.copy(torch.from_numpy(self._host[used]), self._device[used])
            self._on_host = False
