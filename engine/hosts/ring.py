"""Runs steps and page moves through every machine, in the order in which the leader gave them."""

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from engine.hosts.orders import Kind, Order
from engine.kernels.ops import ExpertCounts
from engine.runtime.requests import PromptImage
from engine.runtime.runner import ModelRunner
from engine.runtime.step import Span

if TYPE_CHECKING:  # it imports torch, which only a machine's first worker needs
    from engine.hosts.network import Network

_READY = np.dtype([("page_bytes", "<i8"), ("state_bytes", "<i8"), ("fingerprint", "V16")])


class RingRunner:
    """The leader's StepRunner. It has the last blocks and the head, so logits never travel."""

    replies = None
    # Keeping the extent low would send pages over the network all the time.
    lends_pages = False

    def __init__(self, network: "Network", own: ModelRunner) -> None:
        """It returns when every machine has loaded its part."""
        self._network, self._own = network, own
        self._travelling = 0
        self._early: deque[np.ndarray] = deque()  # logits of steps that a page move had to await
        self.kv_extent = 0
        followers = self._round_trip(Order(Kind.READY))
        network.loading = False
        self.page_bytes = own.page_bytes + int(followers.view(_READY)["page_bytes"].sum())
        self.state_bytes = own.state_bytes + int(followers.view(_READY)["state_bytes"].sum())
        self.fingerprints = followers.tobytes()

    def start(self, spans: Sequence[Span]) -> None:
        """Send a step on its way. Whatever is asked later sees the KV that it writes."""
        self._network.send(Order(Kind.STEP, self.kv_extent, spans=spans).encode())
        self._travelling += 1

    def finish(self) -> np.ndarray:
        """The logits of the oldest step that was started, valid until the next call."""
        return self._early.popleft() if self._early else self._run_own_part()

    def step(self, spans: Sequence[Span]) -> np.ndarray:
        self.start(spans)
        return self.finish()

    def encode(self, image: PromptImage) -> np.ndarray:
        raise ValueError("the front refuses images where there are several machines")

    def read_page(self, page: int) -> np.ndarray:
        theirs = self._round_trip(Order(Kind.READ_PAGE, self.kv_extent, page))
        return np.concatenate([theirs, self._own.read_page(page)])

    def write_page(self, page: int, contents: np.ndarray) -> None:
        theirs, own = np.split(contents, [self.page_bytes - self._own.page_bytes])
        self._round_trip(Order(Kind.WRITE_PAGE, self.kv_extent, page), theirs)
        self._own.write_page(page, own)

    def read_state(self, slot: int) -> np.ndarray:
        theirs = self._round_trip(Order(Kind.READ_STATE, self.kv_extent, slot))
        return np.concatenate([theirs, self._own.read_state(slot)])

    def write_state(self, slot: int, contents: np.ndarray) -> None:
        theirs, own = np.split(contents, [self.state_bytes - self._own.state_bytes])
        self._round_trip(Order(Kind.WRITE_STATE, self.kv_extent, slot), theirs)
        self._own.write_state(slot, own)

    def expert_counts(self) -> ExpertCounts | None:
        return self._own.expert_counts()

    def _run_own_part(self) -> np.ndarray:
        self._travelling -= 1
        order, hidden = _receive(self._network, self._own)
        return self._own.step(order.spans, hidden.view(np.float32))

    def _round_trip(self, order: Order, *data: np.ndarray) -> np.ndarray:
        self._network.send(order.encode(), *data)
        while self._travelling:
            self._early.append(self._run_own_part().copy())
        return _receive(self._network, self._own)[1]


def obey_order(network: "Network", own: ModelRunner, fingerprint: bytes) -> None:
    """A follower does its part of the next order, and hands it on."""
    order, data = _receive(network, own)
    match order.kind:
        case Kind.READY:
            network.loading = False
            result = [data, np.array([(own.page_bytes, own.state_bytes, fingerprint)], _READY)]
        case Kind.STEP:
            result = [own.step(order.spans, data.view(np.float32) if len(data) else None)]
        case Kind.READ_PAGE:
            result = [data, own.read_page(order.page)]
        case Kind.WRITE_PAGE:
            own.write_page(order.page, data[: own.page_bytes])
            result = [data[own.page_bytes :]]
        case Kind.READ_STATE:
            result = [data, own.read_state(order.page)]
        case Kind.WRITE_STATE:
            own.write_state(order.page, data[: own.state_bytes])
            result = [data[own.state_bytes :]]
    network.send(order.encode(), *result)


def _receive(network: "Network", own: ModelRunner) -> tuple[Order, np.ndarray]:
    order, data = Order.decode(network.receive())
    own.kv_extent = order.kv_extent
    return order, data
