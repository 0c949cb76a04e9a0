"""The CPU's side of the mailbox: it runs what a GPU leaves to it in a small step."""

from collections.abc import Callable
from functools import partial

import numpy as np

from engine.kernels.cpu import CpuOps
from engine.kernels.exchange import Channel
from engine.kernels.ops import SMALL_STEP
from engine.native import native

GPU, CPU = 0, 1

HEADER = np.dtype(
    [
        ("round", "i8"),  # a round with another number here holds no request
        ("fetched", "i8"),  # set to the round, later, once the GPU has fetched its share
        ("layer", "i4"),
        ("tokens", "i4"),
        ("deferred", "i4"),  # these two as in Deferral
        ("collects", "i4"),
        ("split_expert", "i4"),  # or -1. The CPU runs only its gate and up, from `split_row`.
        ("split_row", "i4"),
        ("scale", "f4"),
    ]
)


class HostExperts:
    """The GPU posts a round for each layer, and waits for the reply only if it holds a request.

    Offset      In a request                       In its reply
    0           HEADER                             int32: whether the GPU had fetched by then
    experts_at  int32 [tokens, top_k], -1 to skip
    weights_at  float32 [tokens, top_k]
    rows_at     float32 [tokens, hidden]           the same shape: scale times the weighted sums
    inner_at                                       a row of the split expert's gated values for
                                                   each token that chose it
    """

    def __init__(self, cpu: CpuOps, hidden: int, inner: int, top_k: int) -> None:
        self._service = native.ExpertService(cpu.processor, hidden, inner, top_k, SMALL_STEP)
        self._cpu, self._hidden, self._top_k = cpu, hidden, top_k
        self._banks: list[native.ExpertBank] = []
        self._announcements: dict[tuple[int, int, int], Callable[[], None]] = {}
        mailbox = self._service.mailbox
        # Page-aligned, for the GPU to pin.
        self.memory: np.ndarray = mailbox.memory.view()
        self.requests, self.replies = Channel.of(mailbox, GPU), Channel.of(mailbox, CPU)
        self.experts_at: int = self._service.experts_at
        self.weights_at: int = self._service.weights_at
        self.rows_at: int = self._service.rows_at
        self.inner_at: int = self._service.inner_at

    @property
    def busy_seconds(self) -> float:
        return self._service.busy_seconds

    def add_layer(self, bank: native.ExpertBank) -> int:
        """Return the number by which requests name the layer."""
        self._banks.append(bank)
        return self._service.add_layer(bank)

    def serve(self, rounds: int, patience: float) -> int:
        """Follow the GPU for `rounds` rounds, on this thread and the pool, and return how many.

        It returns early once it has waited `patience` seconds for a round.
        """
        return self._service.serve(rounds, patience, self._announce if self._cpu.pager else None)

    def _announce(self, slot_at: int) -> None:
        """Tell the pager of the request in that slot, before it is answered."""
        header = np.frombuffer(self.memory.data, HEADER, 1, slot_at)[0]
        key = _, layer, tokens = slot_at, int(header["layer"]), int(header["tokens"])
        if key not in self._announcements:
            slot = self.memory[slot_at:].data
            x = np.frombuffer(slot, np.float32, tokens * self._hidden, self.rows_at)
            experts = np.frombuffer(slot, np.int32, tokens * self._top_k, self.experts_at)
            x, experts = x.reshape(tokens, -1), experts.reshape(tokens, -1)
            announce = partial(self._cpu.announce, x, self._banks[layer], experts)
            self._announcements[key] = self._cpu.record(announce)
        self._announcements[key]()
