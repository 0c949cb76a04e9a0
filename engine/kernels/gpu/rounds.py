"""The GPU's side of the mailbox protocol, which expert requests and all-reduces share.

A time-out in any mailbox stops all of the GPU's posts and waits until the host resets them. So no
reader ever gets a payload that was computed from a missing one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from engine.kernels.exchange import Channel
from engine.kernels.gpu.launch import Launch, launch
from engine.kernels.gpu.memory import Arena
from engine.kernels.gpu.pinned import PinnedMemory
from engine.kernels.gpu.ptx import nanoseconds, release

ROUND, _ARRIVALS = map(tl.constexpr, range(2))  # the words of `Link.state`
_DEADLINE, _STOPPED = map(tl.constexpr, range(2))  # the words of `Link.timer`
_ARRIVED, _WAITING, _LATE = map(tl.constexpr, range(3))
# A warp polls all senders at once.
MOST_SENDERS = 32


@dataclass(frozen=True)
class Box:
    """A mailbox's geometry in bytes, and which of its senders the GPU is."""

    senders: int
    own: int
    line: int
    first_slot: int
    slot_bytes: int

    @staticmethod
    def of(channels: Sequence[Channel], own: int) -> "Box":
        even, odd = channels[0].slots
        return Box(len(channels), own, even // len(channels), even, odd - even)


class Link(NamedTuple):
    """Arrays on the host, and pointers in a kernel. All but `memory` are int64."""

    memory: Any  # the pinned mailbox
    state: Any  # in VRAM, for this mailbox
    timer: Any  # in VRAM, for all mailboxes
    alarm: Any  # pinned: whether a spin timed out


@triton.jit
def field(memory: tl.tensor, offset: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return (memory + offset).to(tl.pointer_type(TYPE))


@triton.jit
def slot(link: Link, sender: tl.tensor, number: tl.tensor, BOX: tl.constexpr) -> tl.tensor:
    return link.memory + (BOX.first_slot + ((number & 1) + 2 * sender) * BOX.slot_bytes)


@triton.jit
def running(link: Link) -> tl.tensor:
    return tl.load(link.timer + _STOPPED) == 0


@triton.jit
def announce(
    link: Link, number: tl.tensor, allowance: tl.tensor, BOX: tl.constexpr, PAYLOAD: tl.constexpr
) -> None:
    """Post the round, from one program.

    Unless `allowance` is 0, spins end that many microseconds from now.
    """
    counter = field(link.memory, BOX.own * BOX.line, tl.int64)
    if PAYLOAD:
        release(counter, number)
    else:
        tl.debug_barrier()  # every thread has read the old round
        tl.store(counter, number)
    tl.store(link.state + ROUND, number)
    if allowance > 0:
        tl.store(link.timer + _DEADLINE, nanoseconds() + allowance.to(tl.int64) * 1000)


@triton.jit
def publish(link: Link, number: tl.tensor, allowance: tl.tensor, BOX: tl.constexpr) -> None:
    """Announce the round once every program has come here."""
    programs, last = tl.num_programs(0) * tl.num_programs(1), True
    if programs > 1:
        tl.debug_barrier()
        last = tl.atomic_add(link.state + _ARRIVALS, 1, sem="acq_rel", scope="sys") == programs - 1
    if last:
        announce(link, number, allowance, BOX, True)
        tl.store(link.state + _ARRIVALS, 0)


@triton.jit
def await_round(link: Link, number: tl.tensor, BOX: tl.constexpr, WARPS: tl.constexpr) -> tl.tensor:
    """Whether the other senders posted the round in time. For a grid of one program.

    Polls of one word cross the bus one at a time, so each counter is read by one thread alone.
    """
    sender, deadline = tl.arange(0, 32 * WARPS), tl.load(link.timer + _DEADLINE)
    others = (sender < BOX.senders) & (sender != BOX.own)
    counters = field(link.memory, sender * BOX.line, tl.int64)
    status = tl.where(running(link), _WAITING, _LATE)
    while status == _WAITING:
        missing = tl.where(nanoseconds() < deadline, _WAITING, _LATE)
        # By the difference, which stays right when a counter wraps.
        behind = others & (tl.load(counters, others, 0, volatile=True) - number < 0)
        status = tl.max(tl.where(behind, missing, _ARRIVED))
    if status == _LATE:
        tl.store(link.timer + _STOPPED, 1)
        tl.store(link.alarm, 1)
    return status == _ARRIVED


@triton.jit
def wait_kernel(link: Link, BOX: tl.constexpr) -> None:
    await_round(link, tl.load(link.state + ROUND), BOX, 1)


def wait(link: Link, box: Box) -> Launch:
    return launch(wait_kernel, (1,), link, BOX=box, warps=1)


class Spins:
    """The time limit that all of a GPU's spins share."""

    def __init__(self, arena: Arena, pinned: PinnedMemory) -> None:
        self._arena, self._pinned = arena, pinned
        self._timer = arena.allocate((2,), "int64")
        self._alarm = pinned.zeros((1,), "int64", "the mailbox")
        self.time_outs = 0

    def link(self, memory: np.ndarray, purpose: str) -> Link:
        self._pinned.pin(memory, purpose)
        return Link(
            self._pinned.alias(memory, torch.uint8),
            self._arena.allocate((2,), "int64"),
            self._timer,
            self._pinned.alias(self._alarm, torch.int64),
        )

    @property
    def timed_out(self) -> bool:
        return bool(self._alarm[0])

    def reset(self) -> None:
        """With the GPU idle, before a step is run again."""
        self.time_outs += 1
        self._alarm[0] = 0
        self._timer.zero_()
