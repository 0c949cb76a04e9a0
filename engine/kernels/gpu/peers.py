"""The all-reduce: a rank posts its hidden states, and adds up all ranks' in rank order.

In small steps the kernels write and read the pinned slots themselves. In large ones they post only
the header, and the host moves the payloads over the copy engines.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from engine.errors import EngineError
from engine.kernels import exchange as protocol
from engine.kernels.exchange import Exchange
from engine.kernels.gpu import rounds
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Workspace
from engine.kernels.gpu.pinned import PinnedMemory
from engine.kernels.gpu.rounds import ROUND, Box, Link, Spins, field, publish, running, slot
from engine.kernels.gpu.stream import Stream
from engine.kernels.gpu.tiles import Tuning, ceil_div, power_of_two
from engine.kernels.gpu.transfer import Transfer
from engine.kernels.ops import SMALL_STEP, Routing

_PAYLOAD_AT = tl.constexpr(protocol.PAYLOAD_AT)
_SUMMED_CHOICES = tl.constexpr(512)
_KEPT_TRANSFERS = 8


@triton.jit
def _share(WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's elements, which of them exist, and whether it is the first program."""
    token, part = tl.program_id(0), tl.program_id(1)
    column = part * COLUMNS + tl.arange(0, COLUMNS)
    return token * WIDTH + column, column < WIDTH, token + part == 0


@triton.jit
def _checksum(routed: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """The same as a CPU rank's."""
    terms = tl.zeros((_SUMMED_CHOICES,), tl.int32)
    for first in range(0, choices, _SUMMED_CHOICES):
        i = first + tl.arange(0, _SUMMED_CHOICES)
        terms += (tl.load(routed + i, i < choices, -1) + 1) * (2 * i * i + 1)
    return tl.sum(terms.to(tl.int64)).to(tl.int32)  # the interpreter lets no sum wrap


@triton.jit(do_not_specialize=["choices", "allowance"])
def offer_kernel(
    link: Link,
    x: tl.tensor,
    routed: tl.tensor,
    choices: tl.tensor,
    checksum: tl.tensor,
    allowance: tl.tensor,
    BOX: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    number, wanted = tl.load(link.state + ROUND) + 1, running(link)
    at, inside, first = _share(WIDTH, COLUMNS)
    own = slot(link, BOX.own, number, BOX)
    if x is not None:
        tl.store(field(own, _PAYLOAD_AT, tl.float32) + at, tl.load(x + at, inside), inside & wanted)
    if wanted:
        if first:
            value = 0 if routed is None else _checksum(routed, choices)
            tl.store(field(own, 0, tl.int32), value)
            tl.store(checksum, value)
        publish(link, number, allowance, BOX)


@triton.jit
def sum_kernel(
    link: Link,
    x: tl.tensor,
    fetched: tl.tuple,
    checksum: tl.tensor,
    dissenters: tl.tensor,
    BOX: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    WARPS: tl.constexpr,
    WAITS: tl.constexpr,
) -> None:
    """`fetched` has the other ranks' payloads in VRAM, or is None."""
    number, expected = tl.load(link.state + ROUND), tl.load(checksum)
    at, inside, first = _share(WIDTH, COLUMNS)
    own = tl.load(x + at, inside)
    if rounds.await_round(link, number, BOX, WARPS) if WAITS else running(link):
        # All reads of RAM start before any is used, so that they share one round trip.
        rank = tl.arange(0, 32 * WARPS)
        checked = first & (rank < BOX.senders) & (rank != BOX.own)
        headers = field(slot(link, rank, number, BOX), 0, tl.int32)
        theirs = tl.load(headers, checked, 0, volatile=True)
        total = own
        for sender in tl.static_range(tl.constexpr(BOX.senders)):
            if sender == BOX.own:
                part = own
            elif fetched is None:
                payload = field(slot(link, sender, number, BOX), _PAYLOAD_AT, tl.float32)
                part = tl.load(payload + at, inside, volatile=True)
            else:
                part = tl.load(fetched[sender - (sender > BOX.own)] + at, inside)
            total = part if sender == 0 else total + part
        tl.store(x + at, total, inside)
        tl.store(dissenters + rank, 1, checked & (theirs != expected))


def reduction(
    tuning: Tuning,
    workspace: Workspace,
    link: Link,
    box: Box,
    dissenters: object,
    x: torch.Tensor,
    routing: Routing | None,
    seconds: float,
) -> tuple[Launch, list[Launch]]:
    """The launch that posts, and those that follow the wait for the other ranks."""
    (tokens, width), checksum = x.shape, workspace.array("gpu.checksum", (1,), "int32")
    columns = min(power_of_two(width), tuning.reduce_columns)
    warps = min(max(columns // 128, 1), tuning.reduce_warps)
    grid, small = (tokens, ceil_div(width, columns)), tokens <= SMALL_STEP
    shape: dict[str, Any] = {"BOX": box, "WIDTH": width, "COLUMNS": columns}
    routed, choices = (routing.experts, routing.experts.numel()) if routing else (None, 0)
    offer = launch(
        offer_kernel,
        grid if small else (1,),
        *(link, x if small else None, routed, choices, checksum, round(seconds * 1e6)),
        warps=warps,
        **shape,
    )
    alone = grid == (1, 1)
    add = launch(
        sum_kernel,
        grid,
        *(link, x, None if small else _fetched(workspace, box, x), checksum, dissenters),
        WARPS=warps,
        WAITS=alone,
        warps=warps,
        **shape,
    )
    return offer, [rounds.wait(link, box), add] if small and not alone else [add]


def _fetched(workspace: Workspace, box: Box, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(workspace.buffer(f"gpu.fetched.{i}", *x.shape) for i in range(box.senders - 1))


class Peers:
    """The other ranks, as one rank's GPU and host see them."""

    def __init__(
        self,
        exchange: Exchange,
        stream: Stream,
        spins: Spins,
        pinned: PinnedMemory,
        workspace: Workspace,
    ) -> None:
        self._channels = exchange.channels
        if len(self._channels) > rounds.MOST_SENDERS:
            raise EngineError(f"At most {rounds.MOST_SENDERS} GPUs can work as one.")
        self.agree = exchange.agree
        self._exchange, self._stream, self._workspace = exchange, stream, workspace
        self._box = Box.of(self._channels, exchange.rank)
        self._link = spins.link(exchange.memory, "the exchange between GPUs")
        self._transfers: dict[tuple[torch.Size, int, int], Transfer] = {}
        # For each rank, whether its routing differed from this one's.
        self._dissenters = pinned.zeros((self._box.senders,), "int32", "the exchange between GPUs")
        self._dissenters_alias = pinned.alias(self._dissenters, torch.int32)
        self._resume(exchange.posted(exchange.rank))

    def reduction(
        self, tuning: Tuning, x: torch.Tensor, routing: Routing | None, seconds: float
    ) -> tuple[Launch, Callable[[], None], list[Launch]]:
        """What posts, what waits on the host, and what adds. `seconds` is as in `Mailbox.post`."""
        if protocol.PAYLOAD_AT + x.nbytes > self._box.slot_bytes:
            raise ValueError(f"{x.nbytes} bytes do not fit the exchange")
        ends = self._workspace, self._link, self._box, self._dissenters_alias
        offer, add = reduction(tuning, *ends, x, routing, seconds)
        return offer, self._meet if len(x) <= SMALL_STEP else self._transfer(tuning, x), add

    def check(self) -> None:
        """With the GPU idle: fail if another rank routed differently."""
        if self._dissenters.any():
            others = " and ".join(f"rank {rank}" for rank in np.flatnonzero(self._dissenters))
            self._dissenters[:] = 0
            raise EngineError(
                f"Rank {self._box.own} chose other experts than {others}, so their sum would be "
                "wrong. Run with --split layer."
            )

    def recover(self) -> None:
        """With all GPUs idle after a time-out: skip to the last round that any rank posted."""
        latest = self._exchange.latest_round()
        self.agree()  # nobody may post before all have looked
        self._resume(latest)

    def _resume(self, number: int) -> None:
        self._link.state[ROUND.value].fill_(number)

    def _meet(self) -> None:
        # A GPU wakes nobody, so each host waits for its own, and then sleeps on the other hosts.
        self._stream.drain()
        self.agree()

    def _transfer(self, tuning: Tuning, x: torch.Tensor) -> Transfer:
        """A step's all-reduces use few buffers, which are then cut up only once."""
        fetched = _fetched(self._workspace, self._box, x)
        key = x.shape, x.data_ptr(), fetched[0].data_ptr()
        if key not in self._transfers:
            if len(self._transfers) == _KEPT_TRANSFERS:
                self._transfers.clear()
            self._transfers[key] = Transfer(self._exchange, self._stream, tuning, x, fetched)
        return self._transfers[key]
